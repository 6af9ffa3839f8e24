"""The processes of `hsgdet serve --workers`: their start, supervision and shutdown."""
