"""One writer for each format. Each streams, so memory does not grow with the detections."""
