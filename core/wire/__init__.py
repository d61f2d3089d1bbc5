"""Codecs and transports: how rows and errors cross a socket."""
