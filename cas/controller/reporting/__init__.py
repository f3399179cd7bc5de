"""What a study tells its reader: gains, warnings and comparisons."""
