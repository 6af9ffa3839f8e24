"""Fill a store with a long history and many members, by writing its tables directly."""

from dataclasses import asdict
from datetime import UTC, datetime, timedelta

import numpy as np
from sqlalchemy import literal, select

from hsgdet.graph_store import tables
from hsgdet.graph_store.vectors import pack_vector, unpack_vector

_ROWS_PER_INSERT = 1000


def add_growth_versions(store, class_id, version_count):
    """Add `version_count` versions, each of which increments the support of `class_id`."""
    vocabulary = store.load_latest()
    node, last_version = vocabulary.classes[class_id], vocabulary.version + version_count
    numbers = select(literal(vocabulary.version + 1).label("version")).cte(recursive=True)
    numbers = numbers.union_all(
        select(numbers.c.version + 1).where(numbers.c.version < last_version)
    )
    rows = {
        tables.versions: {
            "fingerprint": vocabulary.fingerprint,
            "created_at": datetime.now(UTC),
            "actor": "worker",
            "action": "grow",
            "summary": "Added evidence",
        },
        tables.classes: {name: value for name, value in asdict(node).items() if value is not None},
    }
    with store.begin() as connection:
        for table, values in rows.items():
            columns = {name: literal(value, table.c[name].type) for name, value in values.items()}
            if "support" in columns:
                columns["support"] = numbers.c.version + (node.support - vocabulary.version)
            query = select(numbers.c.version, *columns.values())
            connection.execute(table.insert().from_select(["version", *columns], query))
        connection.execute(tables.store.update().values(version=last_version))
        _increment_revision(connection)


def add_members(store, prototype_id, member_count, seed=0, noise_std=0.02, window_bytes=None):
    """Add noisy copies of a sighting of `prototype_id`, two per source. Return their ids."""
    rng = np.random.default_rng(seed)
    ids = rng.integers(2**63, size=member_count).tolist()
    with store.begin() as connection:
        query = select(tables.sightings).filter_by(prototype_id=prototype_id, state="exemplar")
        template = dict(connection.execute(query.limit(1)).mappings().one())
        template["window"] = rng.bytes(window_bytes) if window_bytes else template["window"]
        embedding = unpack_vector(template["embedding"])
        for start in range(0, member_count, _ROWS_PER_INSERT):
            rows = [
                template
                | {
                    "id": ids[index],
                    "state": "member",
                    "source": f"{ids[index - index % 2]:016x}" * 4,
                    "seen_at": template["seen_at"] + timedelta(seconds=index),
                    "embedding": pack_vector(rng.normal(embedding, noise_std)),
                }
                for index in range(start, min(start + _ROWS_PER_INSERT, member_count))
            ]
            connection.execute(tables.sightings.insert(), rows)
        _increment_revision(connection)
    return ids


def _increment_revision(connection):
    connection.execute(tables.store.update().values(revision=tables.store.c.revision + 1))
