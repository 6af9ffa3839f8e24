"""Users' edits of the vocabulary, with undo, purge, export and import."""
