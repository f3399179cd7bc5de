"""Architectures, the moves between them, and the spaces that bound a search."""
