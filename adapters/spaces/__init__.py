"""Fits a model to an env's spaces."""
