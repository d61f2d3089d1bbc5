"""For a GPU machine with no network: a folder to carry there, and the one command to run in it."""
