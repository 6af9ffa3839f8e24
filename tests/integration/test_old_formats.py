"""Stores, exports and backups in tests/fixtures, written by earlier releases from synthetic tiles.

Schema 0001 is that of commit 537f14f, 0002 of ab256d8, and 0003 of 4cd1e38, which added backups.
Schema 0009, of f2a5ff7, has a taught class, a collection with imagery and reviews, and a job.
"""

import base64
import gzip
import json
import sqlite3
from contextlib import closing
from datetime import UTC, date, datetime
from pathlib import Path

import numpy as np
import pytest
import sqlalchemy as sa
from alembic import command
from safetensors.numpy import load_file, save_file

from hsgdet.graph_store import tables
from hsgdet.graph_store.backup import restore_backup
from hsgdet.graph_store.catalog.tables import advance_id_sequences
from hsgdet.graph_store.database import build_alembic_config
from hsgdet.graph_store.sightings.queries import read_embeddings
from hsgdet.graph_store.vectors import unpack_vector
from hsgdet.model.artifact import ModelFiles
from hsgdet.model.embeddings import (
    EMBEDDING_WIDTH,
    get_appearance_embedding,
    get_semantic_embedding,
)
from hsgdet.model.runtime.torch_runtime import TorchRuntime
from hsgdet.service.settings import Settings
from hsgdet.service.stores import get_embedded_database_path, open_store, open_stores
from tests.support.doubles import make_image, open_block_service
from tests.support.review import ReviewHarness
from tests.support.service import ServiceHarness
from tests.support.upgraded_model import build_upgraded_files

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures"
PRESERVED_FIELDS = ("name", "origin", "decisions", "support")


def read_fixture(name):
    return gzip.decompress((FIXTURE_DIRECTORY / f"{name}.json.gz").read_bytes())


def decode_value(column, value):
    if value is not None and isinstance(column.type, sa.LargeBinary):
        return base64.b64decode(value)
    if value is not None and isinstance(column.type, sa.Date):
        return date.fromisoformat(value)
    is_time = value is not None and isinstance(column.type, sa.DateTime)
    return datetime.fromisoformat(value) if is_time else value


@pytest.fixture(params=["0001", "0002", "0003"])
def old_store(request, store_env):
    if url := store_env.get("HSGDET_DATABASE_URL"):
        engine = sa.create_engine(url.replace("postgresql:", "postgresql+psycopg:"))
    else:
        Settings().data_dir.mkdir()
        engine = sa.create_engine(f"sqlite:///{get_embedded_database_path(Settings())}")
    schema, content = sa.MetaData(), json.loads(read_fixture(f"schema-{request.param}"))
    with engine.begin() as connection:
        command.upgrade(build_alembic_config(connection), request.param)
        schema.reflect(connection)
        for name, rows in content.items():
            table = schema.tables[name]
            for row in rows:
                values = {k: decode_value(table.c[k], v) for k, v in row.items() if v is not None}
                connection.execute(table.insert(), values)
        if "catalog_images" in content:
            advance_id_sequences(connection)
    engine.dispose()
    return content


@pytest.fixture
def service(store_env, files):
    """Without `migrated_store`, so that opening the service migrates `old_store`."""
    with open_block_service(files) as opened:
        yield ServiceHarness(*opened)


@pytest.fixture
def reembedding_service(service, monkeypatch):
    """The fixtures are of earlier weights, so the worker embeds them again: with the double."""
    embed = service.pipeline.embed_sighting
    monkeypatch.setattr("hsgdet.service.worker.loop.build_lazy_embedder", lambda *_: embed)
    return service


@pytest.mark.parametrize("old_store", ["0001", "0002", "0003", "0009"], indirect=True)
def test_migrating_keeps_every_value(old_store):
    store = open_store(Settings())
    schema = sa.MetaData()
    with store.connect() as connection:
        schema.reflect(connection)
        for name, rows in old_store.items():
            table = schema.tables[name]
            for row, migrated_row in zip(
                rows, connection.execute(table.select()).mappings(), strict=True
            ):
                for key, value in row.items():
                    assert assume_utc(migrated_row[key]) == assume_utc(
                        decode_value(table.c[key], value)
                    )
    store.close()


def assume_utc(value):
    is_naive = isinstance(value, datetime) and not value.tzinfo
    return value.replace(tzinfo=UTC) if is_naive else value


def test_older_store_supports_discovery_and_undo(old_store, reembedding_service):
    service = reembedding_service
    text_classes = {row["name"]: 0 for row in old_store["classes"] if row["origin"] == "user"}
    assert service.get_added_classes() == {"beacon": 6} | text_classes
    assert service.get(f"/vocabulary/{service.get_class_id('beacon')}")["stored_members"] == 6
    service.pipeline.buffer.push([base64.b64decode(row["payload"]) for row in old_store["buffer"]])
    service.create_worker().process_batch()
    assert service.get_added_classes() == {"beacon": 6} | text_classes
    assert [c["name"] for c in service.get("/vocabulary?state=rejected")["classes"]] == ["silo"]
    widths = [len(unpack_vector(row[1])) for row in read_embeddings(service.pipeline.store)]
    assert widths == [EMBEDDING_WIDTH] * (len(old_store["sightings"]) + 1)
    assert not service.post_tiles([30])["results"][0]["warnings"]
    renamed = next(row["version"] for row in old_store["versions"] if row["action"] == "edit")
    service.post_json("/vocabulary/undo", version=renamed)
    assert service.get_added_classes() == {"lighthouse": 6} | text_classes


@pytest.mark.parametrize("old_store", ["0009"], indirect=True)
def test_older_catalog_keeps_its_reviews(old_store, service):
    catalog = ReviewHarness(service.client, service.pipeline)
    assert catalog.count_labels() == {"airplane": 1, "ship": 1, "silo": 1}
    [rejected] = [d for d in catalog.list_reviews() if not d["review"]["accepted"]]
    catalog.undo(rejected)
    assert catalog.count_labels() == {"airplane": 2, "ship": 1, "silo": 1}
    assert service.client.get(f"/detections/{rejected['id']}/crop").status_code == 200


def test_older_store_upgrades_to_model_that_trains_its_classes(old_store, files):
    expected = {row["id"]: row for row in sorted(old_store["classes"], key=lambda r: r["version"])}
    upgraded_files = build_upgraded_files(files, ["lighthouse", "silo", "greenhouse"])
    store, _ = open_stores(Settings(), upgraded_files)
    vocabulary = store.load_latest()
    store.close()
    for class_id, row in expected.items():
        node = vocabulary.classes[class_id]
        assert [getattr(node, key) for key in PRESERVED_FIELDS] == [
            row[key] for key in PRESERVED_FIELDS
        ]
        assert (class_id in vocabulary.trained_ids) == (row["state"] != "rejected")
    assert vocabulary.get_path(vocabulary.seed_ids["lighthouse"])[-2:] == ["tower", "beacon"]


@pytest.mark.parametrize(("version", "text_classes"), [(1, {}), (2, {"greenhouse": 0})])
def test_export_of_each_format_imports(service, version, text_classes):
    export = read_fixture(f"export-{version}")
    service.client.post("/vocabulary/import", content=export).raise_for_status()
    assert service.get_added_classes() == {"beacon": 6} | text_classes
    assert service.detect_label(30, "lighthouse") == "beacon"


def test_older_backup_restores_every_row(reembedding_service, tmp_path):
    service = reembedding_service
    path, store = tmp_path / "backup", service.pipeline.store
    path.write_bytes(gzip.decompress((FIXTURE_DIRECTORY / "backup-0003.sqlite.gz").read_bytes()))
    restore_backup(path, store, service.pipeline.buffer, replace=False)
    with closing(sqlite3.connect(path)) as backup, store.connect() as connection:
        for name in ("versions", "classes", "prototypes", "sightings"):
            [[expected_count]] = backup.execute(f"SELECT count(*) FROM {name}")
            rows = connection.execute(tables.metadata.tables[name].select()).all()
            if name == "versions":
                # The running service can already have added a version for its trained classes.
                rows = [row for row in rows if row.version <= expected_count]
            assert len(rows) == expected_count > 0
    assert service.get_added_classes() == {"beacon": 6, "greenhouse": 0}
    assert [c["name"] for c in service.get("/vocabulary?state=rejected")["classes"]] == ["silo"]
    assert service.pipeline.buffer.count_pending() == 1
    assert service.create_worker().process_batch() == 1
    assert service.get("/stats")["worker"]["learned"] == 12
    assert service.detect_label(30, "lighthouse") == "beacon"


def test_format_1_model_derives_appearance_from_semantic_embedding(tmp_path):
    files = ModelFiles.find("clip")  # of format 2
    weights = {k: v for k, v in load_file(files.weights_path).items() if not k.startswith("look.")}
    save_file(weights, tmp_path / "weights.safetensors")
    config = files.config.model_dump(mode="json", exclude={"without", "attributes", "thresholds"})
    (tmp_path / "config.json").write_text(json.dumps(config | {"format": 1}))
    [outputs] = TorchRuntime(ModelFiles.find(tmp_path), "cpu").run(make_image()[None])
    np.testing.assert_allclose(
        get_appearance_embedding(outputs.embeddings),
        get_appearance_embedding(get_semantic_embedding(outputs.embeddings)),
        atol=1e-5,
    )
