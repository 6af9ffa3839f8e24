"""HSGDet in PyTorch. Boxes are x1, y1, x2, y2 in pixels of the input."""
