"""The one training loop, used by `cas train` and by every trial."""
