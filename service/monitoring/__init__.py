"""Metrics, statistics and logging."""
