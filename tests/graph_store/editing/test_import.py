"""A repeated import adds nothing, whatever was edited in between."""

from dataclasses import replace

import numpy as np

from hsgdet.graph_store.editing.export import export_vocabulary
from hsgdet.model.embeddings import CLIP_WIDTH


def populate_store(harness):
    """Add classes with exemplars, with only a text embedding, with nothing, and a rejected one."""
    for word in ("silo", "pond", "lighthouse"):
        harness.learn_cluster(word)
    harness.editor.reject_class(harness.get_class_id("lighthouse"))
    harness.editor.add_text_class("kiln", 1, np.full(CLIP_WIDTH, 0.04, np.float32))
    emptied = harness.make_sightings("house", count=1)
    harness.editor.teach_class("barn", 1, emptied, harness.files.fingerprint)
    harness.editor.purge_source(emptied[0].source, harness.buffer)
    return export_vocabulary(harness.store)


def assert_import_after_each_edit_changes_nothing(harness, export):
    editor, get_id = harness.editor, harness.get_class_id
    [rejected] = [c for c in harness.store.load_latest().classes.values() if c.state == "rejected"]
    pond_ids = [exemplar.id for exemplar in export.groups[1].exemplars]
    edits = [
        *(
            edit
            for name in ("silo", "kiln", "barn")
            for edit in (
                lambda name=name: editor.edit_class(get_id(name), name="other"),
                lambda name=name: editor.reject_class(get_id(name)),
                lambda name=name: editor.merge_class(get_id(name), get_id("pond")),
            )
        ),
        lambda: editor.confirm_class(rejected.id),
        lambda: editor.eject_members(get_id("pond"), pond_ids),
        lambda: editor.split_class(get_id("pond"), pond_ids, "pool"),
    ]
    for edit in edits:
        result = edit()
        assert not editor.import_classes(export).changed, result.summary
        editor.undo_version(result.version)


def test_import_of_own_export_keeps_later_decisions(harness):
    assert_import_after_each_edit_changes_nothing(harness, populate_store(harness))


def test_repeated_import_keeps_later_decisions(harness):
    export = populate_store(harness)
    harness.editor.roll_back(1)
    harness.editor.import_classes(export)
    assert harness.get_supports() == {"silo": 5, "pond": 5, "kiln": 0, "barn": 0}
    assert_import_after_each_edit_changes_nothing(harness, export)


def test_new_clusters_of_a_later_export_follow_renames_and_rejections(harness):
    first = populate_store(harness)
    for word in ("silo", "pond"):
        harness.learn_cluster(word, appearance_seed=1)
    second = export_vocabulary(harness.store)
    editor = harness.editor
    editor.roll_back(1)
    editor.import_classes(first)
    editor.reject_class(harness.get_class_id("pond"))
    editor.edit_class(harness.get_class_id("silo"), name="bin")
    editor.edit_class(harness.get_class_id("kiln"), name="silo")
    editor.import_classes(second)
    assert harness.get_supports() == {"bin": 10, "silo": 0, "barn": 0}


def test_unrelated_class_with_a_formerly_used_name_is_imported(harness):
    harness.learn_cluster("silo")
    export = export_vocabulary(harness.store)
    export.groups[0].exemplars = harness.make_sightings("pond")
    harness.editor.edit_class(harness.get_class_id("silo"), name="lighthouse")
    harness.editor.import_classes(export)
    assert harness.get_supports() == {"lighthouse": 5, "silo": 5}


def test_imported_name_applies_to_the_same_objects_in_an_unedited_class(harness):
    harness.learn_cluster("silo")
    export = export_vocabulary(harness.store)
    export.classes[-1] = replace(export.classes[-1], name="bin", named_by="person", decisions=1)
    harness.editor.import_classes(export)
    assert harness.get_supports() == {"bin": 5}
