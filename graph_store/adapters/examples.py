"""Taught examples: the sightings whose box a user drew, which have a `found_size`."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from pydantic import BaseModel, ConfigDict, Field
from sqlalchemy import Connection, select

from hsgdet.graph_store.catalog.blocks import iter_batches
from hsgdet.graph_store.database import Database
from hsgdet.graph_store.sightings.queries import update_sightings
from hsgdet.graph_store.sightings.sighting import Box
from hsgdet.graph_store.tables import IS_TAUGHT, sightings

_SELECT_PLACEMENTS = select(sightings.c.id, sightings.c.prototype_id).where(IS_TAUGHT)


class TrainingCrop(BaseModel):
    """A crop with more background than a sighting's `window`. The fields are as for that."""

    model_config = ConfigDict(
        frozen=True, ser_json_bytes="base64", val_json_bytes="base64", allow_inf_nan=False
    )

    content: bytes
    box: Box
    scale: float = Field(gt=0, le=1)


class ExampleValues(NamedTuple):
    """What teaching adds to a sighting, which may be stored already."""

    found_size: float
    crop: TrainingCrop | None


def read_example_prototype_ids(database: Database) -> dict[int, int | None]:
    """Return the prototype id of every taught example, by sighting id."""
    with database.connect() as connection:
        return {row.id: row.prototype_id for row in connection.execute(_SELECT_PLACEMENTS)}


def read_training_crops(database: Database, ids: Collection[int]) -> dict[int, TrainingCrop]:
    """Return the crops of those of the sightings `ids` that have one."""
    columns = sightings.c["id", "training_crop", "training_crop_box", "training_crop_scale"]
    query = select(*columns).where(sightings.c.training_crop_scale.is_not(None))
    with database.connect() as connection:
        return {
            id_: TrainingCrop(content=content, box=box, scale=scale)
            for batch in iter_batches(list(ids))
            for id_, content, box, scale in connection.execute(
                query.where(sightings.c.id.in_(batch))
            )
        }


def write_examples(connection: Connection, examples: Mapping[int, ExampleValues]) -> None:
    rows = {
        id_: {
            "found_size": found_size,
            "training_crop": crop and crop.content,
            "training_crop_box": crop and crop.box,
            "training_crop_scale": crop and crop.scale,
        }
        for id_, (found_size, crop) in examples.items()
    }
    update_sightings(connection, rows)
