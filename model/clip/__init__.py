"""The frozen CLIP model and its files."""
