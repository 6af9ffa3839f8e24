"""Fill an embedded store with synthetic classes."""

from pathlib import Path

import numpy as np

from hsgdet.graph_store.vocabulary.history import CommitInfo
from hsgdet.graph_store.vocabulary.snapshot import Prototype, VocabularyClass
from hsgdet.model.artifact import ModelFiles
from hsgdet.model.embeddings import EMBEDDING_WIDTH, get_appearance_embedding, l2_normalize
from hsgdet.service.settings import Settings
from hsgdet.service.stores import open_stores


def add_classes(data_dir: Path, count: int) -> None:
    """Add `count` classes, each with one random unit vector as its prototype."""
    files = ModelFiles.find("default")
    store, _ = open_stores(Settings(data_dir=data_dir), files)
    head, before = store.read_head(), store.load_latest()
    appearance_embeddings = l2_normalize(
        np.random.default_rng(0).normal(size=(count, EMBEDDING_WIDTH))
    ).astype(np.float32)
    ids = range(before.next_class_id, before.next_class_id + count)
    after = before.with_changes(
        (VocabularyClass(id_, f"class {id_}", before.root_id, "discovered") for id_ in ids),
        (
            Prototype(id_, id_, v)
            for id_, v in zip(ids, get_appearance_embedding(appearance_embeddings), strict=True)
        ),
    )
    store.commit(head, before, after, CommitInfo("worker", "discover", "Added synthetic classes"))
