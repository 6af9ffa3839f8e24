"""Convert published datasets into one class-balanced set of training chips."""
