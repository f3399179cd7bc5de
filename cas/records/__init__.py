"""Studies, trials and their metrics, as the plain values that every layer speaks of."""
