"""Training: crops, targets, losses and the loop."""
