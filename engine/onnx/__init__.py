"""ONNX graphs as forward passes."""
