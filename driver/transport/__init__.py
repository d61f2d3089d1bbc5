"""Served policies as RuntimeModels, and the connections that carry their rows."""
