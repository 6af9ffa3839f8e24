"""The types that say where an image is. Importing this module does not load GDAL."""

import os

import pystac

Location = str | os.PathLike[str] | pystac.Item | pystac.ItemCollection
"""A path, a URL or a STAC object."""
