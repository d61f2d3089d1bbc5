"""Policies: episode state, adapters and a forward pass."""

from .loading import DeviceChoice, load_policy

__all__ = ["DeviceChoice", "load_policy"]
