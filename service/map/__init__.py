"""The dashboard's map: imagery for display, and layers of stored detections."""
