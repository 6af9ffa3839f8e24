"""Import the optional dependencies of the `train` extra on first use."""

from types import ModuleType

from hsgdet.model.errors import MissingDependencyError


def import_transformers() -> ModuleType:
    """Return the `transformers` module. Raises MissingDependencyError if it is not installed."""
    try:
        import transformers
    except ModuleNotFoundError as error:
        raise MissingDependencyError(
            f"the owl and sam teachers need transformers ({error}); "
            'run pip install ".[train]", or use --teacher=mser or --teacher=base'
        ) from error
    return transformers
