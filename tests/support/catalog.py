"""Georeferenced images of coloured blocks, and a client for the catalog's routes."""

import numpy as np
from rasterio import Affine

from tests.support.doubles import RED, make_image
from tests.support.rasters import UTM, encode_tiff
from tests.support.service import ServiceHarness

MAY, JUNE = "2024-05-01", "2024-06-01"


def make_scene(blocks, width=256, height=256, seed=0):
    """`blocks` are (x, y) or (x, y, colour): the top left corners of blocks of 20 x 10 px."""
    pixels = make_image(width, height, [], seed=seed)
    for x, y, *colour in blocks:
        pixels[y : y + 10, x : x + 20] = colour[0] if colour else RED
    return pixels


def encode_scene(pixels, left=0, top=0, grid=UTM, **options):
    """A GeoTIFF whose top left corner is at pixel (`left`, `top`) of `grid`."""
    a, b, c, d, e, f = grid["transform"][:6]
    transform = Affine(a, b, c + a * left + b * top, d, e, f + d * left + e * top)
    return encode_tiff(
        np.ascontiguousarray(pixels), crs=grid["crs"], transform=transform, **options
    )


class CatalogHarness(ServiceHarness):
    def store(self, *images, collection="site", learn=False, keep_imagery=False, **options):
        """Return the result of each image."""
        options |= {"collection": collection, "learn": learn, "keep_imagery": keep_imagery}
        return self.post(*images, **options)["results"]

    def query(self, path, **options):
        response = self.client.get(path, params=options)
        assert response.status_code == 200, response.text
        return response.json()

    def list_detections(self, **options):
        return self.query("/detections", **options)["detections"]

    def count_labels(self, **options):
        return {
            c["label"]: c["count"] for c in self.query("/detections/counts", **options)["counts"]
        }
