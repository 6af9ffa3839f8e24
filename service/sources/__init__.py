"""Turn paths, URLs and STAC items into image sources."""
