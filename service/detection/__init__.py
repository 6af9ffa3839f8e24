"""A tile's way through: slice, batch, detect, merge, match."""
