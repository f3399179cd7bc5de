"""The `onnx` format: one graph from token ids to log-probabilities."""
