"""Frozen models and detectors whose cached output supervises training."""
