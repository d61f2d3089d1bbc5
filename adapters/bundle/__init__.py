"""Bundles: what a policy's author declares, and the files that hold it."""
