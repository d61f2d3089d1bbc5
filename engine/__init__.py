"""Policies and language models, and what loads them."""

from .loading import DeviceChoice, load_language_model, load_policy, load_token_engine

__all__ = ["DeviceChoice", "load_language_model", "load_policy", "load_token_engine"]
