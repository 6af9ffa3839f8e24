"""Erase a source image's sightings, crops and detections, and all that was learned from them."""

from dataclasses import replace
from datetime import datetime

from sqlalchemy import Connection, func, select

from hsgdet.graph_store.adapters.record import TrainingRecord
from hsgdet.graph_store.adapters.weights import erase_source_adapters, is_trained_from
from hsgdet.graph_store.catalog.deletion import delete_source_images
from hsgdet.graph_store.database import Database
from hsgdet.graph_store.editing.transaction import EditTransaction
from hsgdet.graph_store.sightings.queries import find_ids_by_source
from hsgdet.graph_store.sightings.sighting import Placement, SightingState
from hsgdet.graph_store.tables import moves, prototypes, purges, sightings, versions


class SourcePurge:
    def __init__(self, transaction: EditTransaction, source: str) -> None:
        self._transaction = transaction
        self._source = source
        self.sighting_ids = find_ids_by_source(transaction.database, source)
        placements = (transaction.placements.get(id_, Placement()) for id_ in self.sighting_ids)
        self._affected_prototype_ids = {
            p.prototype_id for p in placements if p.state == SightingState.EXEMPLAR
        }
        self._affected_prototype_ids |= self._find_former_prototype_ids()
        for id_ in set(self.sighting_ids) & set(transaction.placements):
            transaction.set_placement(id_, Placement())
        transaction.deleted_sighting_ids.update(self.sighting_ids)
        transaction.stale_prototype_ids.update(id_ for id_ in self._affected_prototype_ids if id_)
        digest = transaction.before.training.adapter_digest
        if digest and is_trained_from(transaction.database, digest, source):
            transaction.vocabulary = replace(transaction.vocabulary, training=TrainingRecord())

    def remove_emptied_classes(self) -> None:
        """Call after `finalize`. Trained classes and those with a user decision are kept."""
        before, after = self._transaction.before, self._transaction.vocabulary
        for class_id in before.prototypes_by_class.keys() - after.prototypes_by_class.keys():
            if class_id and not (
                after.classes[class_id].decisions or class_id in after.trained_ids
            ):
                self._transaction.update_class(class_id, state="removed")

    def write_changes(self, connection: Connection) -> None:
        version = self._transaction.before.version + 1
        old_rows = prototypes.c.id.in_(self._affected_prototype_ids) & (
            prototypes.c.version < version
        )
        if first_version := connection.scalar(
            select(func.min(prototypes.c.version)).where(old_rows)
        ):
            clear_vectors = (
                prototypes.update().where(old_rows).values(vector=None, clip_vector=None)
            )
            connection.execute(clear_vectors)
            is_affected_version = versions.c.version.between(
                first_version, version - 1
            ) & versions.c.purged_by.is_(None)
            connection.execute(
                versions.update().where(is_affected_version).values(purged_by=version)
            )
        connection.execute(purges.insert().values(version=version, source=self._source))
        delete_source_images(connection, self._source)
        erase_source_adapters(connection, self._source)
        self._transaction.write_changes(connection)

    def _find_former_prototype_ids(self) -> set[int | None]:
        query = (
            select(moves.c.from_prototype_id)
            .join(sightings, sightings.c.id == moves.c.sighting_id)
            .where(sightings.c.source == self._source, moves.c.from_state == SightingState.EXEMPLAR)
        )
        with self._transaction.database.connect() as connection:
            return set(connection.scalars(query))


def read_purge_times(database: Database) -> dict[str, datetime]:
    """Return each source's last purge time. Earlier buffered sightings must be dropped."""
    query = select(purges.c.source, versions.c.created_at).join(
        versions, versions.c.version == purges.c.version
    )
    with database.connect() as connection:
        rows = connection.execute(query.order_by("created_at"))
        return {row.source: row.created_at for row in rows}


def truncate_write_ahead_log(database: Database) -> None:
    """Truncate SQLite's write-ahead log, which still contains the deleted pages."""
    if database.is_sqlite:
        with database.connect() as connection:
            connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)")
