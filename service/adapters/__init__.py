"""Train the adapter from examples and reviews, and report each class's training state."""
