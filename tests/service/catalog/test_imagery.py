"""The imagery that a collection keeps for display."""

import hashlib
import io
import math

import numpy as np
import pytest
from PIL import Image
from rasterio import Affine

from hsgdet.graph_store.backup import restore_backup, write_backup
from tests.support.catalog import JUNE, MAY, CatalogHarness, encode_scene, make_scene
from tests.support.doubles import GREEN, encode_image, open_block_service
from tests.support.jobs import wait_for_job
from tests.support.rasters import UTM, cut_tiles

SCENE = encode_scene(make_scene([(100, 40)]))
ACROSS_ANTIMERIDIAN = {"crs": "EPSG:32660", "transform": Affine(0.5, 0, 833_900, 0, -0.5, 1000)}
ROTATED = {"crs": "EPSG:32633", "transform": Affine(0.4, 0.3, 500_000, 0.3, -0.4, 4_000_000)}


def read_pixel(catalog, z, world_x, world_y, **options):
    """The RGBA value of the imagery at a point of the unit square, or None in an empty tile."""
    (x, column), (y, row) = (divmod(int(v * 2**z * 512), 512) for v in (world_x, world_y))
    response = catalog.client.get(f"/collections/site/imagery/{z}/{x}/{y}", params=options)
    assert response.raise_for_status().headers["cache-control"] == "no-store"
    if response.status_code == 204:
        return None
    return Image.open(io.BytesIO(response.content)).convert("RGBA").getpixel((column, row))


def read_ground_pixel(catalog, lon_lat, z=18, **options):
    y = 0.5 - math.log(math.tan(math.pi / 4 + math.radians(lon_lat[1]) / 2)) / (2 * math.pi)
    return read_pixel(catalog, z, lon_lat[0] / 360 + 0.5, y, **options)


def get_dominant_channel(pixel):
    is_bright = pixel and all(pixel[3:]) and max(pixel[:3]) > 170
    return "RGB"[np.argmax(pixel[:3])] if is_bright else None


def get_crop_status(catalog, detection):
    return catalog.client.get(f"/detections/{detection['id']}/crop").status_code


def get_imagery_bytes(catalog):
    return catalog.query("/map")["imagery_bytes"]


def test_imagery_is_kept_by_default_even_without_learning(embedded_catalog):
    for options, expected_status in [({"keep_imagery": False}, 204), ({"learn": False}, 200)]:
        [result] = embedded_catalog.post(SCENE, collection="site", **options)["results"]
        assert get_crop_status(embedded_catalog, result["detections"][0]) == expected_status
        assert (get_imagery_bytes(embedded_catalog) > 0) == (expected_status == 200)


@pytest.mark.parametrize("grid", [UTM, ROTATED, ACROSS_ANTIMERIDIAN])
def test_tiles_align_with_detections(embedded_catalog, grid):
    scene = encode_scene(make_scene([(10, 40), (225, 200, GREEN)]), grid=grid)
    [result] = embedded_catalog.store(scene, keep_imagery=True)
    assert len(result["detections"]) == 2
    for detection in result["detections"]:
        channel, centre = "R" if detection["label"] == "airplane" else "G", detection["centre"]
        for z in (15, 20):
            assert get_dominant_channel(read_ground_pixel(embedded_catalog, centre, z)) == channel
        # One metre outside a corner is background.
        outside = centre + 1.2 * np.subtract(detection["footprint"][0], centre)
        assert get_dominant_channel(read_ground_pixel(embedded_catalog, outside)) is None
    assert read_ground_pixel(embedded_catalog, (0, 0)) is None


def test_tiles_select_by_date_and_draw_the_latest_on_top(catalog):
    green_scene = encode_scene(make_scene([(100, 40, GREEN)]))
    [result] = catalog.store(green_scene, datetime=JUNE, keep_imagery=True)
    catalog.store(SCENE, datetime=MAY, keep_imagery=True)
    centre = result["detections"][0]["centre"]
    queries = [{}, {"datetime": MAY}, {"datetime": JUNE}, {"undated": True}]
    channels = [get_dominant_channel(read_ground_pixel(catalog, centre, **q)) for q in queries]
    assert channels == ["G", "R", "G", None]


def test_image_without_georeference_has_tiles_crops_and_transparent_nodata(embedded_catalog):
    pixels = np.dstack([make_scene([(100, 40)]), np.full((256, 256), 255, np.uint8)])
    pixels[128:, :, 3] = 0
    [result] = embedded_catalog.store(encode_image(pixels), keep_imagery=True)
    block, masked = (
        read_pixel(embedded_catalog, 11, 110 / 2**20, y / 2**20, image_id=result["image_id"])
        for y in (45, 200)
    )
    assert (get_dominant_channel(block), masked[3]) == ("R", 0)
    crop = embedded_catalog.client.get(f"/detections/{result['detections'][0]['id']}/crop").content
    assert get_dominant_channel(Image.open(io.BytesIO(crop)).getpixel((128, 128))) == "R"


def test_imagery_over_the_limit_is_refused_and_detections_are_stored(files, tmp_path):
    options = {"data_dir": tmp_path, "max_imagery_bytes": 40_000}
    with open_block_service(files, **options) as opened:
        catalog = CatalogHarness(*opened)
        [kept] = catalog.store(SCENE, keep_imagery=True)
        [refused] = catalog.store(SCENE, collection="other", keep_imagery=True)
        assert (kept["warning_codes"], refused["warning_codes"]) == ([], ["imagery_full"])
        assert get_crop_status(catalog, refused["detections"][0]) == 204
        assert catalog.store(SCENE, keep_imagery=True)[0]["warning_codes"] == []

        catalog.client.delete("/collections/site/imagery").raise_for_status()
        assert catalog.count_labels(collection="site") == {"airplane": 1}
        assert b"JFIF" not in b"".join(p.read_bytes() for p in tmp_path.iterdir() if p.is_file())
        catalog.store(SCENE, collection="other", keep_imagery=True)
        assert get_crop_status(catalog, refused["detections"][0]) == 200


def test_deletion_purge_and_restore_cover_imagery(catalog, tmp_path):
    [result] = catalog.store(SCENE, keep_imagery=True)
    byte_count, pipeline = get_imagery_bytes(catalog), catalog.pipeline
    write_backup(pipeline.store, pipeline.buffer, backup := tmp_path / "backup")
    for path in (
        "/collections/site/imagery",
        f"/collections/site/images/{result['image_id']}",
        "/collections/site",
        f"/sources/{hashlib.sha256(SCENE).hexdigest()}",
    ):
        catalog.client.delete(path).raise_for_status()
        assert get_imagery_bytes(catalog) == 0
        with pipeline.store.connect() as connection:
            assert connection.exec_driver_sql("SELECT count(*) FROM catalog_patches").scalar() == 0
        restore_backup(backup, pipeline.store, pipeline.buffer, replace=True)
        assert get_imagery_bytes(catalog) == byte_count
        assert get_crop_status(catalog, result["detections"][0]) == 200


def test_purge_of_a_mosaic_tile_erases_its_pixels(embedded_catalog):
    catalog = embedded_catalog
    tiles = cut_tiles(make_scene([(100, 40), (2800, 40)], width=3000, height=128), 1000)
    response = catalog.client.post(
        "/jobs",
        files=[("file", item) for item in tiles.items()],
        params={"collection": "site", "learn": False, "keep_imagery": True},
    )
    assert wait_for_job(catalog.client, response.headers["location"])["status"] == "done"
    centres = sorted(detection["centre"] for detection in catalog.list_detections())

    def read_channels():
        return [get_dominant_channel(read_ground_pixel(catalog, centre)) for centre in centres]

    assert read_channels() == ["R", "R"]
    digest = hashlib.sha256(tiles["0000_0000.tif"]).hexdigest()
    catalog.client.delete(f"/sources/{digest}").raise_for_status()
    assert read_channels() == [None, "R"]


def test_imagery_needs_a_key_and_its_deletion_the_edit_key(files, tmp_path):
    keys = {"api_key": "edit", "read_keys": ["read"]}
    with open_block_service(files, data_dir=tmp_path, **keys) as (client, _):
        for path in ("/map", "/collections/site/imagery/0/0/0", "/detections/1/crop"):
            assert client.get(path).status_code == 401
        client.headers["Authorization"] = "Bearer read"
        assert client.delete("/collections/site/imagery").status_code == 403
