from itertools import islice, product

import numpy as np
import rasterio
from rasterio import Affine
from rasterio.windows import Window

from hsgdet.model.data import tiles
from hsgdet.model.data.datasets import load_split
from hsgdet.model.data.images import Label, LabelledImage
from hsgdet.model.data.tiles import tile_large_images
from hsgdet.model.imagery.decoding import open_scene
from tests.support.doubles import RED, encode_image, make_image
from tests.support.rasters import UTM, encode_tiff

BLOCK = (100, 40, 140, 60)


def test_200_megapixel_multiband_scene_is_tiled_with_the_serving_pixels(tmp_path, monkeypatch):
    path, pixels = tmp_path / "a.tif", make_image(512, 512, [BLOCK]).astype("u2") * 8
    layout = {"width": 20_000, "height": 10_000, "count": 4, "dtype": "uint16", "nodata": 0}
    with rasterio.open(path, "w", **layout, **UTM, tiled=True, sparse_ok=True) as dataset:
        dataset.write(pixels.transpose(2, 0, 1)[[0, 1, 2, 1]], window=Window(0, 0, 512, 512))
    (tmp_path / "a.txt").write_text("100 40 140 40 140 60 100 60 ship")
    # Read only the first two of the 72 tiles, for speed. The second has no valid pixel.
    monkeypatch.setattr(tiles, "product", lambda *spans: islice(product(*spans), 2))
    [tile] = tile_large_images(load_split(tmp_path, "train"), tmp_path / "tiles")
    assert tile.boxes.tolist() == [list(BLOCK)]
    with open_scene(path) as scene:
        expected = scene.read((0, 0, 2048, 2048), 2048, 2048).pixels
    np.testing.assert_array_equal(tile.read_pixels(), expected)


def test_fine_resolution_is_resampled_as_in_serving(tmp_path):
    transform = Affine(0.025, 0, 500_000, 0, -0.025, 4_000_000)
    box = (8400, 40, 8560, 120)
    (path := tmp_path / "a.tif").write_bytes(
        encode_tiff(make_image(9000, 160, [box]), crs=UTM["crs"], transform=transform)
    )
    image = LabelledImage.from_labels(path, [Label("ship", box)], ["ship"])
    empty, tile = tile_large_images([image], tmp_path / "tiles")
    assert (empty.labels, empty.labelled_classes) == ((), {"ship"})
    x1, y1, x2, y2 = tile.boxes[0].round().astype(int)
    assert (x2 - x1, y2 - y1) == (40, 20)
    assert (tile.read_pixels()[y1 + 1 : y2 - 1, x1 + 1 : x2 - 1] == RED).all()


def test_ordinary_images_are_not_tiled(tmp_path):
    (tmp_path / "a.png").write_bytes(encode_image(make_image()))
    (tmp_path / "b.tif").write_bytes(encode_tiff(make_image(), **UTM))
    images = [LabelledImage(path) for path in sorted(tmp_path.iterdir())]
    result = tile_large_images(images, tmp_path / "tiles")
    assert [tile.path for tile in result] == [image.path for image in images]
