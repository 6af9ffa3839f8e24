"""Stored images and detections, in named collections."""
