import pickle  # noqa: TID251 (a job passes its source to a child process)

import numpy as np
import pytest
from rasterio import Affine

from hsgdet.model.imagery.errors import MosaicError, TooLargeError
from hsgdet.model.imagery.mosaic import build_mosaic, plan_mosaics
from hsgdet.model.imagery.options import ReadOptions
from hsgdet.model.imagery.source import ImageSource
from tests.support.doubles import make_image
from tests.support.rasters import UTM, A, B, G, R, cut_tiles, encode_tiff

MAX_PIXELS = 10**8
PIXELS = make_image(300, 200)
JUNE, JULY = ({"TIFFTAG_DATETIME": f"2021:0{month}:05 10:00:00"} for month in (6, 7))


def make_sources(pixels=PIXELS, directory="a", side=128, **options):
    tiles = cut_tiles(pixels, side, **options)
    return [ImageSource(f"{directory}/{name}", content) for name, content in tiles.items()]


def count_tiles(sources):
    return [len(scene.member_digests) for scene in plan_mosaics(sources, MAX_PIXELS).scenes]


def add_nodata(pixels):
    pixels = pixels.astype("i2") * 8
    pixels[:, :40] = -9999
    return pixels


@pytest.mark.parametrize(
    ("pixels", "options"),
    [
        (PIXELS, {}),
        (PIXELS // 8, {}),
        (add_nodata(PIXELS), {"nodata": -9999}),
        (add_nodata(make_image(1400, 200)), {}),
        (np.dstack([PIXELS, PIXELS[..., 1] * (PIXELS[..., 0] < 70)]), {"tags": [R, G, B, A]}),
    ],
)
@pytest.mark.parametrize("buffer", [0, 16])
def test_mosaic_has_the_pixels_of_the_merged_scene(pixels, options, buffer, monkeypatch):
    monkeypatch.setattr("hsgdet.model.imagery.mosaic_dataset._MAX_OPEN_FILES", 3)
    mosaic = build_mosaic(make_sources(pixels, buffer=buffer, **options)[::-1], MAX_PIXELS)
    merged = ImageSource(None, encode_tiff(pixels, **UTM, **options))
    reads = [
        ((0, 0, 300, 200), 300, 200),
        ((0, 0, 300, 200), 100, 67),
        ((99.5, 9, 200, 150), 150, 210),
    ]
    results = []
    for source in (pickle.loads(pickle.dumps(mosaic)), merged):
        with source.open(ReadOptions(), MAX_PIXELS) as scene:
            patches = [scene.read(*read) for read in reads[::-1]]
            results.append((scene.georeference.transform[:6], scene.raster.stretch, patches))
    np.testing.assert_equal(*results)


def test_gap_is_masked_and_digest_ignores_order():
    sources = make_sources()[1:]
    mosaic = build_mosaic(sources, MAX_PIXELS)
    with mosaic.open(ReadOptions(), MAX_PIXELS) as scene:
        assert (~scene.read((0, 0, 300, 200), 300, 200).valid).sum() == 128**2
    assert mosaic.digest == build_mosaic(sources[::-1], MAX_PIXELS).digest
    source, box = mosaic.locate_box(np.array([120, 10, 160, 30]))
    assert (source, box.tolist()) == (sources[0], [-8, 10, 32, 30])


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (make_sources(metadata=JULY)[1], "different acquisition dates"),
        (make_sources(PIXELS.astype("u2"))[1], "different bands"),
        (make_sources(make_image(300, 200, seed=1), buffer=16)[1], None),
        (make_sources(make_image(300, 200, seed=1), side=100)[1], "the same ground"),
        (make_sources()[0], "the same ground"),
        (ImageSource("b", encode_tiff(PIXELS)), "no map coordinates"),
        (ImageSource("b", encode_tiff(PIXELS, **UTM | {"crs": 32634})), "different CRSs"),
        (
            ImageSource(
                "b",
                encode_tiff(PIXELS, crs=32633, transform=Affine(1, 0, 500_064, 0, -1, 4_000_000)),
            ),
            "different pixel grids",
        ),
    ],
)
def test_only_tiles_of_one_scene_are_joined(other, cause):
    sources = [make_sources()[0], other]
    assert count_tiles(sources) == ([1, 1] if cause else [2])
    if cause:
        with pytest.raises(MosaicError, match=cause):
            build_mosaic(sources, MAX_PIXELS)


def test_two_surveys_are_separated_by_date_or_directory():
    later = make_image(300, 200, seed=1)
    assert count_tiles(make_sources(metadata=JUNE) + make_sources(later, metadata=JULY)) == [6, 6]
    assert count_tiles(make_sources() + make_sources(later, "b")) == [6, 6]
    assert count_tiles(make_sources() + make_sources(later)) == [1] * 12


def test_merged_scene_is_not_joined_with_its_own_tiles():
    assert count_tiles([*make_sources(), ImageSource("b/all", encode_tiff(PIXELS, **UTM))]) == [
        6,
        1,
    ]


def test_truncated_tile_is_left_out_of_the_mosaic():
    first, *others = make_sources()
    assert count_tiles([ImageSource("a/cut", first.content[:20_000]), *others]) == [1, 5]


def test_pixel_limit_applies_to_the_whole_mosaic():
    with pytest.raises(TooLargeError, match="300 x 200"):
        build_mosaic(make_sources(), 128**2)
