"""The server: a front for each wire, one way in, and a loop for each model."""
