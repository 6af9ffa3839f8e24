"""The checkpoint of a re-embedding: the sightings that are done. It is empty at other times."""

from collections.abc import Mapping

from sqlalchemy import BigInteger, Column, Connection, String, Table, select

from hsgdet.graph_store.database import Database
from hsgdet.graph_store.sightings.queries import update_sightings
from hsgdet.graph_store.sightings.sighting import Sighting
from hsgdet.graph_store.tables import metadata

reembedded_sightings = Table(
    "reembedded_sightings",
    metadata,
    Column("id", BigInteger, primary_key=True, autoincrement=False),
    Column("fingerprint", String(64), nullable=False),
)


def read_checkpoint(database: Database) -> dict[int, str]:
    """Return, by sighting id, the fingerprint of the weights that re-embedded it."""
    with database.connect() as connection:
        return {row.id: row.fingerprint for row in connection.execute(select(reembedded_sightings))}


def write_checkpoint(
    connection: Connection, sightings: Mapping[int, Sighting] | None, fingerprint: str
) -> None:
    """Store the embeddings of `sightings`, and mark them as done. None clears the checkpoint."""
    if sightings is None:
        connection.execute(reembedded_sightings.delete())
    elif sightings:
        fields = {"embedding", "found_size"}
        update_sightings(
            connection, {i: s.model_dump(include=fields) for i, s in sightings.items()}
        )
        is_listed = reembedded_sightings.c.id.in_(list(sightings))
        connection.execute(reembedded_sightings.delete().where(is_listed))
        rows = [{"id": id_, "fingerprint": fingerprint} for id_ in sightings]
        connection.execute(reembedded_sightings.insert(), rows)
