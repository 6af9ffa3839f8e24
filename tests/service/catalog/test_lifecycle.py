"""Deletion, purge, backup and jobs."""

import hashlib

import pytest
from sqlalchemy import func, select

from hsgdet.graph_store import tables
from hsgdet.graph_store.backup import restore_backup, write_backup
from hsgdet.graph_store.catalog import deletion
from hsgdet.graph_store.errors import StoreError
from tests.support.catalog import MAY, CatalogHarness, encode_scene, make_scene
from tests.support.doubles import GREEN, open_block_service
from tests.support.processes import wait_until

SCENE = make_scene([(30, 30), (180, 60, GREEN)])


def count_catalog_rows(catalog):
    with catalog.pipeline.store.connect() as connection:
        return sum(
            connection.scalar(select(func.count()).select_from(table))
            for name, table in tables.metadata.tables.items()
            if name.startswith("catalog_")
        )


def purge(catalog, image):
    catalog.client.delete(f"/sources/{hashlib.sha256(image).hexdigest()}").raise_for_status()


def run_job(catalog, *images, **options):
    parts = [("file", (f"{index}.tif", image)) for index, image in enumerate(images)]
    response = catalog.client.post("/jobs", files=parts, params={"collection": "site"} | options)
    path = f"/jobs/{response.raise_for_status().json()['id']}"
    wait_until(lambda: catalog.get(path)["status"] not in ("queued", "running"), 120, "the job")
    return catalog.get(path)


def test_deleted_collection_leaves_no_rows_even_after_a_crash(catalog, monkeypatch):
    catalog.store(encode_scene(SCENE), encode_scene(SCENE[:, 100:], 100))
    [old] = catalog.list_detections(label="ship")
    with monkeypatch.context() as patch:
        patch.setattr(deletion, "erase_deleted_collections", lambda _: None)
        assert catalog.client.delete("/collections/site").status_code == 204
    assert catalog.list_detections() == catalog.query("/collections")["collections"] == []
    assert catalog.client.get(f"/detections/{old['id']}").status_code == 404

    catalog.store(encode_scene(SCENE))
    assert [d["id"] > old["id"] for d in catalog.list_detections()] == [True, True]
    assert catalog.client.delete("/collections/site").status_code == 204
    assert count_catalog_rows(catalog) == 0
    assert catalog.client.delete("/collections/site").status_code == 404


def test_purge_erases_a_file_from_every_collection(catalog):
    purged, kept = encode_scene(SCENE), encode_scene(SCENE[:, 100:], 100)
    catalog.store(purged, kept)
    catalog.store(purged, collection="other", datetime=MAY)
    purge(catalog, purged)
    assert catalog.count_labels() == {"ship": 1}
    collections = catalog.query("/collections")["collections"]
    assert [(c["image_count"], c["stored_detections"]) for c in collections] == [(0, 0), (1, 1)]


def test_job_stores_a_mosaic_from_which_one_tile_can_be_purged(embedded_catalog):
    catalog, scene = (
        embedded_catalog,
        make_scene([(30, 30), (99, 795), (9, 1400, GREEN)], 256, 1600),
    )
    tiles = [encode_scene(scene[top : top + 800], 0, top) for top in (0, 800)]
    job = run_job(catalog, *tiles, datetime=MAY)
    returned = catalog.get(f"/jobs/{job['id']}/detections")["detections"]
    assert sorted(d["id"] for d in returned) == [d["id"] for d in catalog.list_detections()]
    assert catalog.count_labels(image_id=job["image"]["image_id"]) == {"airplane": 2, "ship": 1}
    area = catalog.query("/detections/counts")["searched_area_m2"]
    purge(catalog, tiles[0])
    assert catalog.count_labels() == {"airplane": 1, "ship": 1}
    assert catalog.query("/detections/counts")["searched_area_m2"] == pytest.approx(area / 2, 1e-3)


def test_backup_restores_the_catalog_into_either_store(catalog, files, tmp_path):
    (tmp_path / "source").mkdir()
    embedded = {"data_dir": tmp_path / "source", "database_url": None, "redis_url": None}
    with open_block_service(files, **embedded) as opened:
        source = CatalogHarness(*opened)
        source.store(encode_scene(SCENE), encode_scene(SCENE[:, 100:], 100), datetime=MAY)
        expected = source.list_detections()
        write_backup(source.pipeline.store, source.pipeline.buffer, tmp_path / "first")
    stores = catalog.pipeline.store, catalog.pipeline.buffer
    restore_backup(tmp_path / "first", *stores, replace=False)
    write_backup(*stores, tmp_path / "second")
    with pytest.raises(StoreError, match="--replace"):
        restore_backup(tmp_path / "second", *stores, replace=False)
    restore_backup(tmp_path / "second", *stores, replace=True)
    assert catalog.list_detections(bbox="14,36,16,37") == expected
    catalog.store(encode_scene(SCENE, 1000), collection="other")
    assert catalog.count_labels() == {"airplane": 2, "ship": 2}
