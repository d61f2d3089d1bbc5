"""From observation to model input, and from model output to the action that a robot plays."""
