"""Scenes too large for one request, processed in the background."""
