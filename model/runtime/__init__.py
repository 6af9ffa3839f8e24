"""Inference runtimes with a common interface."""
