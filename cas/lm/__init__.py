"""The language model: backbones, RNNs, heads, evaluation and model files."""
