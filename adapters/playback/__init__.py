"""The client's side of an episode: its steps, its chunks and its history rows."""
