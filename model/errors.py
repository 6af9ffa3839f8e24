"""Errors in loading or running a model."""


class ModelError(ValueError):
    """A model name or directory is invalid."""


class MissingDependencyError(ModelError):
    """An optional dependency is not installed. The message names the extra that provides it."""
