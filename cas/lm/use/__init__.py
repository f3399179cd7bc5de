"""What a loaded model does: score texts, predict the next word and generate."""
