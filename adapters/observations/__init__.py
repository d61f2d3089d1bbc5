"""From observations to a model's inputs."""
