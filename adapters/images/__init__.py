"""From a camera's image to a model's pixels."""
