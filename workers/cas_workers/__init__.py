"""What runs on a device: the training loop, and its adapter to Ray Tune."""
