"""Review of stored detections: decisions, the review queue, labelled areas and datasets."""
