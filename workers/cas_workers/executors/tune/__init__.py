"""The Ray Tune executor, which runs a search's trials."""
