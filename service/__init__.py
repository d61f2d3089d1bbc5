"""The server: a registry of models, one dispatch path, and a front for each wire protocol."""
