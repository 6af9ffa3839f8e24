"""The detection catalog: recording, relabelling, queries, similarity and change."""
