"""Catalog exceptions."""

from hsgdet.graph_store.errors import StoreError


class CatalogNotFoundError(LookupError):
    """There is no such collection, image or detection."""


class CollectionFullError(StoreError):
    """A write would take a collection over its size limit. Nothing of it was stored."""


class IndexNotReadyError(RuntimeError):
    """The similarity index cannot answer yet. A retry may succeed."""


class NoEmbeddingError(ValueError):
    """The detection has no prediction of the model."""
