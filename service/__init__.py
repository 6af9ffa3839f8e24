"""Imagery, batching, routes, the worker and the command line."""
