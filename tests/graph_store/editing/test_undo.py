"""An undo also takes back what the worker learned because of the undone edit."""

from dataclasses import replace

import numpy as np
import pytest

from hsgdet.graph_store.vocabulary.history import CommitInfo
from hsgdet.graph_store.vocabulary.tree import ConflictError, merge_classes
from hsgdet.model.embeddings import CLIP_WIDTH


def learn_words(harness, *words, **options):
    for word in words:
        harness.learn_cluster(word, **options)


def test_undo_of_merge_returns_later_clusters_through_redo_and_undo(harness):
    learn_words(harness, "silo", "pond")
    merge = harness.merge_class("silo", "pond")
    harness.learn_cluster("silo", appearance_seed=1)
    harness.learn_cluster("pond", appearance_seed=2)
    harness.learn_cluster("silo", appearance_seed=3, similarity=0)  # it joins by its name alone
    assert harness.get_supports() == {"pond": 25}

    undo = harness.editor.undo_version(merge).version
    assert harness.get_supports() == {"silo": 15, "pond": 10}
    harness.learn_cluster("silo", appearance_seed=4)
    redo = harness.editor.undo_version(undo).version
    harness.learn_cluster("silo", appearance_seed=5)
    assert harness.get_supports() == {"pond": 35}
    undo = harness.editor.undo_version(redo).version
    assert harness.get_supports() == {"silo": 25, "pond": 10}

    harness.editor.undo_version(undo)
    harness.editor.undo_version(merge)
    assert harness.get_supports() == {"silo": 25, "pond": 10}


def test_undo_of_chained_merges_returns_each_cluster_to_its_class(harness):
    words = "silo", "pond", "lighthouse"
    learn_words(harness, *words)
    first, second = harness.merge_class("silo", "pond"), harness.merge_class("pond", "lighthouse")
    learn_words(harness, *words, appearance_seed=1)
    with pytest.raises(ConflictError, match="undo the later edit first"):
        harness.editor.undo_version(first)
    harness.editor.undo_version(second)
    assert harness.get_supports() == {"pond": 20, "lighthouse": 10}
    harness.editor.undo_version(first)
    assert harness.get_supports() == dict.fromkeys(words, 10)


def test_undo_of_merge_leaves_later_merges_and_taught_examples(harness):
    learn_words(harness, "silo", "pond")
    merge = harness.merge_class("silo", "pond")
    harness.teach_class("pond", "silo", appearance_seed=1, count=2)
    harness.teach_class("bin", "silo", appearance_seed=2, count=3)
    harness.learn_cluster("lighthouse")
    harness.merge_class("bin", "pond"), harness.merge_class("lighthouse", "pond")
    harness.editor.undo_version(merge)
    assert harness.get_supports() == {"silo": 5, "pond": 15}


def test_undo_of_automatic_merge_returns_later_clusters(harness):
    harness.learn_cluster("silo")
    harness.learn_cluster("silo", appearance_seed=1, similarity=0)
    store, before = harness.store, harness.store.load_latest()
    silo = replace(before.find_by_name("silo"), support=5)
    unnamed = replace(silo, id=before.next_class_id, name="unnamed 1", word=None)
    split = before.with_changes(
        [silo, unnamed], [replace(before.prototypes[2], class_id=unnamed.id)]
    )
    head = store.commit(store.read_head(), before, split, CommitInfo("worker", "discover", ""))
    merged = merge_classes(split, unnamed, silo)
    head = store.commit(head, split, merged, CommitInfo("worker", "merge", ""))
    harness.learn_cluster("silo", appearance_seed=1, similarity=0.65)  # 0.76 to the unnamed class
    harness.learn_cluster("silo", appearance_seed=2)
    assert harness.get_supports() == {"silo": 20}
    harness.editor.undo_version(head.version)
    assert harness.get_supports() == {"silo": 10, "unnamed 1": 10}


def test_undo_of_merge_returns_clusters_to_a_class_added_by_name(harness):
    harness.learn_cluster("pond")
    harness.editor.add_text_class("silo", 1, np.ones(CLIP_WIDTH, np.float32))
    merge = harness.merge_class("silo", "pond")
    harness.learn_cluster("silo")
    assert harness.get_supports() == {"pond": 10}
    harness.editor.undo_version(merge)
    assert harness.get_supports() == {"pond": 5, "silo": 5}


def test_rollback_of_merge_leaves_no_later_cluster_in_the_target(harness):
    learn_words(harness, "silo", "pond")
    merge = harness.merge_class("silo", "pond")
    harness.learn_cluster("silo", appearance_seed=1)
    rollback = harness.editor.roll_back(merge - 1).version
    assert harness.get_supports() == {"silo": 5, "pond": 5}
    harness.editor.undo_version(rollback)
    assert harness.get_supports() == {"pond": 15}
    harness.editor.undo_version(merge)
    assert harness.get_supports() == {"silo": 10, "pond": 5}


def test_undo_of_teaching_releases_clusters_learned_through_the_examples(harness):
    harness.learn_cluster("pond")
    mistake = harness.teach_class("pond", "silo", count=2).version
    harness.learn_cluster("silo", appearance_seed=1, similarity=0.85)
    harness.learn_cluster("pond", appearance_seed=2)
    assert harness.get_supports() == {"pond": 17}
    undo = harness.editor.undo_version(mistake).version
    assert harness.get_supports() == {"pond": 10}
    harness.editor.undo_version(undo)
    assert harness.get_supports() == {"pond": 17}


def test_undo_of_split_returns_what_the_new_class_learned(harness):
    harness.learn_cluster("silo")
    examples = harness.make_sightings("pond", count=2)
    harness.editor.teach_class("silo", 1, examples, harness.files.fingerprint)
    member_ids = [example.id for example in examples]
    split = harness.editor.split_class(harness.get_class_id("silo"), member_ids, "pond").version
    harness.learn_cluster("pond", count=1)
    harness.learn_cluster("pond", appearance_seed=1)
    assert harness.get_supports() == {"silo": 5, "pond": 8}
    harness.editor.undo_version(split)
    assert harness.get_supports() == {"silo": 13}


def test_similar_clusters_stay_rejected_until_the_rejection_is_undone(harness):
    harness.learn_cluster("silo")
    rejection = harness.editor.reject_class(harness.get_class_id("silo")).version
    harness.learn_cluster("silo", appearance_seed=1)
    harness.learn_cluster("silo", appearance_seed=2, similarity=0)
    assert harness.get_supports() == {}
    harness.editor.undo_version(rejection)
    assert harness.get_supports() == {"silo": 15}


def test_rejected_class_is_restored_after_its_name_was_added_again(harness):
    harness.learn_cluster("silo")
    silo, editor = harness.get_class_id("silo"), harness.editor
    rejection = editor.reject_class(silo).version
    added = editor.add_text_class("Silo", 1, np.ones(CLIP_WIDTH, np.float32)).subject
    result = editor.confirm_class(silo)
    assert result.summary == "Restored 'silo' as 'silo (restored)', since its name is taken"
    assert harness.get_supports() == {"silo (restored)": 5, "Silo": 0}

    editor.undo_version(result.version)
    with pytest.raises(ConflictError, match=f"class {added.id} is called 'Silo' already; rename"):
        editor.undo_version(rejection)
    editor.edit_class(added.id, name="bin")
    editor.undo_version(rejection)
    assert harness.get_supports() == {"silo": 5, "bin": 0}
