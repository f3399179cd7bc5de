"""Models as folders that stand alone."""
