"""Reviews across new weights, restarts, backups and deletion."""

import hashlib

import pytest
from sqlalchemy import func, select

from hsgdet.graph_store.backup import restore_backup, write_backup
from hsgdet.graph_store.catalog import tables
from hsgdet.service.worker import loop
from tests.support.catalog import encode_scene, make_scene
from tests.support.doubles import GREEN, BlockRuntime, encode_image, open_block_service
from tests.support.review import ReviewHarness
from tests.support.upgraded_model import build_upgraded_files


class ColourBlindRuntime(BlockRuntime):
    """It misses the blocks of one channel, and offsets the others by `offset` pixels."""

    def __init__(self, files, channel, offset=0):
        super().__init__(files)
        self.channel, self.offset = channel, offset

    def _compute_outputs(self, pixels):
        pixels = pixels.copy()
        pixels[..., self.channel] = 0
        return super()._compute_outputs(pixels)

    def _outline_block(self, mask):
        return super()._outline_block(mask) + self.offset


@pytest.mark.parametrize("encode", [encode_scene, encode_image])
def test_reviews_move_to_the_detections_of_new_weights(encode, files, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "build_lazy_embedder", lambda *_: lambda sighting: sighting)
    rows = (30, 1400)  # in the first and the last row of slices
    blocks = [block for y in rows for block in ((30, y), (70, y), (110, y), (150, y, GREEN))]
    image = encode(make_scene(blocks, 256, 1500))
    with open_block_service(files, ColourBlindRuntime(files, 1), data_dir=tmp_path) as opened:
        catalog = ReviewHarness(*opened)
        [result] = catalog.store(image)
        found = catalog.list_by_position()
        for y, (rejected, relabelled, corrected) in zip(rows, (found[:3], found[3:]), strict=True):
            catalog.review(rejected, accepted=False)
            catalog.review(relabelled, label="vehicle")
            catalog.review(corrected, box=[100, y - 10, 140, y + 20])
            catalog.add_object(result["image_id"], "ship", [150, y, 170, y + 10])
        expected = catalog.list_objects()
        assert len(expected) == 6
    # The second weights find the ships too; the third miss the airplanes; the fourth find all.
    for number, channel in enumerate((2, 0, 2)):
        upgraded = build_upgraded_files(files, [])
        vars(upgraded)["fingerprint"] = f"weights {number}"
        runtime = ColourBlindRuntime(upgraded, channel, offset=1)
        with open_block_service(upgraded, runtime, data_dir=tmp_path) as opened:
            catalog = ReviewHarness(*opened)
            catalog.create_worker().process_batch()
            assert catalog.list_objects() == expected
            catalog.store(image)
            assert {d["model"] for d in catalog.list_detections()} == {upgraded.model_id}
            assert catalog.list_objects(min_score=0) == expected
            reviewed = catalog.list_reviews()
            assert len(reviewed) == 8
            if number == 2:
                for detection in reviewed:
                    catalog.undo(detection)
                assert catalog.count_labels() == {"airplane": 6, "ship": 2}
                assert catalog.query("/collections/site")["stored_detections"] == 8


def test_corrected_object_counts_once_after_an_overlapping_image_is_replaced(embedded_catalog):
    catalog, scene = embedded_catalog, make_scene([(100, 30)])
    [first, _] = catalog.store(encode_scene(scene), encode_scene(scene[:, 50:], 50))
    catalog.review(first["detections"][0], label="ship", box=[90, 20, 150, 60])
    catalog.add_object(first["image_id"], "vehicle", [100, 100, 120, 110])
    catalog.store(encode_scene(scene), bands="1,2,2")
    assert catalog.count_labels() == {"ship": 1, "vehicle": 1}


def test_backup_keeps_reviews_and_purge_erases_them(catalog, tmp_path):
    [result] = catalog.store(image := encode_scene(make_scene([(30, 30), (30, 60)])))
    rejected, corrected = catalog.list_by_position()
    catalog.review(rejected, accepted=False)
    catalog.review(corrected, box=[28, 58, 54, 72])
    catalog.add_object(result["image_id"], "ship", [200, 200, 220, 210])
    expected, stores = catalog.list_reviews(), (catalog.pipeline.store, catalog.pipeline.buffer)
    write_backup(*stores, tmp_path / "backup")

    catalog.client.delete(f"/sources/{hashlib.sha256(image).hexdigest()}").raise_for_status()
    with catalog.pipeline.store.connect() as connection:
        for table in (tables.reviews, tables.overridden_detections, tables.labelled_areas):
            assert connection.scalar(select(func.count()).select_from(table)) == 0

    restore_backup(tmp_path / "backup", *stores, replace=True)
    assert catalog.list_reviews() == expected
    catalog.undo(rejected)
    assert catalog.count_labels() == {"airplane": 2, "ship": 1}
