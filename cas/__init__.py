"""Coordinate architecture search for left-to-right language models."""
