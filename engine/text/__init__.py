"""The token engine, the decode loop above it, and language models as the server serves them."""
