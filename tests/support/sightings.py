"""Sightings that need no detector."""

from datetime import UTC, datetime

from hsgdet.graph_store.sightings.sighting import BufferEntry, Sighting
from hsgdet.model.imagery.decoding import open_scene
from hsgdet.model.imagery.local_files import make_local_source
from hsgdet.service.sightings.context_crops import encode_context_crop


def make_sighting(source_digit="a", **fields):
    defaults = {
        "source": source_digit * 64, "box": (0, 0, 9, 9), "score": 1, "parent_id": 1,
        "embedding": b"", "window": b"", "window_box": (0, 0, 9, 9), "window_scale": 1,
        "seen_at": datetime.now(UTC),
    }  # fmt: skip
    return Sighting(**defaults | fields)


def make_payload(source_digit="a", **fields):
    entry = BufferEntry(fingerprint="", sighting=make_sighting(source_digit, **fields))
    return entry.model_dump_json().encode()


def make_labelled_sighting(image, box):
    with open_scene(image.path) as scene:
        window, window_box, scale = encode_context_crop(scene, box)
    return make_sighting(
        source=make_local_source(image.path, None).digest,
        box=tuple(box.tolist()),
        window=window,
        window_box=window_box,
        window_scale=scale,
    )
