"""World coordinates: the unit square of the XYZ tile at zoom 0, with y downward.

Georeferenced data is in Web Mercator. An image's own pixels are divided by `WORLD_PIXELS`.
"""

import numpy as np

from hsgdet.graph_store.catalog.geometry import Envelope, wrap_longitudes
from hsgdet.model.arrays import FloatArray

WORLD_PIXELS = 2**20
"""The longest side that an image can have."""
_MAX_LATITUDE = 89.999


def project_to_world(lon_lat: FloatArray, centre_longitude: FloatArray | float = 0) -> FloatArray:
    """Project (..., 2) points. x leaves [0, 1] to stay within 180° of `centre_longitude`."""
    longitudes = wrap_longitudes(lon_lat[..., 0], centre_longitude)
    latitudes = np.radians(np.clip(lon_lat[..., 1], -_MAX_LATITUDE, _MAX_LATITUDE))
    y = 0.5 - np.arcsinh(np.tan(latitudes)) / (2 * np.pi)
    return np.stack([0.5 + longitudes / 360, y], axis=-1)


def compute_tile_envelope(z: int, x: int, y: int) -> Envelope:
    north, south = np.degrees(np.arctan(np.sinh(np.pi * (1 - np.array([y, y + 1]) / 2 ** (z - 1)))))
    return Envelope(360 * x / 2**z - 180, float(south), 360 * (x + 1) / 2**z - 180, float(north))
