"""During a study: which trials to run next, and which to keep."""
