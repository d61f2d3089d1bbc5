"""The wire protocol, and the Python that `make protos` generates from it."""
