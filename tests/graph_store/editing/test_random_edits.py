"""Seeded random sequences of sightings, edits, undos and restarts, on both stores."""

from collections import Counter
from contextlib import suppress
from datetime import UTC, datetime
from random import Random

import numpy as np
import pytest

from hsgdet.graph_store.editing.export import VocabularyExport, export_vocabulary
from hsgdet.graph_store.sightings.queries import read_placements, read_sightings
from hsgdet.graph_store.sightings.sighting import Sighting, SightingState, compute_prototype
from hsgdet.graph_store.vectors import pack_vector
from hsgdet.graph_store.vocabulary.history import read_changes
from hsgdet.graph_store.vocabulary.tree import EditError, list_ancestors
from hsgdet.model.embeddings import get_appearance_embedding, l2_normalize
from hsgdet.service.curation.editing import create_editor
from hsgdet.service.settings import Settings
from hsgdet.service.stores import open_stores
from hsgdet.service.worker.learner import VocabularyLearner
from tests.support.doubles import embed_as_network, encode_image, get_word_vector, make_image
from tests.support.upgraded_model import build_upgraded_files

WORDS = ["lighthouse", "silo", "pond", "airship", "house", "cottage", "farmland"]
DECIDED_FIELDS = ("name", "parent_id", "state", "merged_into")


class StoreSimulation:
    def __init__(self, files, seed):
        self.files, self.random, self.noise = files, Random(seed), np.random.default_rng(seed)
        self.sources, self.edits, self.store = [], [], None
        self.models = [files]
        self.reopen_store()

    def reopen_store(self):
        if self.store:
            self.store.close()
        self.models.reverse()
        self.files = self.models[0]
        self.store, self.buffer = open_stores(Settings(), self.files)
        self.editor = create_editor(self.store, self.files)
        self.learner = None

    def make_sightings(self, count):
        self.sources.append(f"{self.random.getrandbits(256):064x}")
        centre = get_word_vector(self.files, self.random.choice(WORDS))
        noise_std = self.random.choice([0.01, 0.04])
        return [
            Sighting(
                source=self.sources[-1],
                box=(index, 0, index + 20, 20),
                score=0.5,
                parent_id=1,
                embedding=pack_vector(
                    l2_normalize(centre + self.noise.normal(0, noise_std, len(centre)))
                ),
                window=encode_image(
                    make_image(48, 48, [], seed=self.random.getrandbits(32)), "JPEG"
                ),
                window_box=(14, 14, 34, 34),
                window_scale=1,
                seen_at=datetime.now(UTC),
            )
            for index in range(count)
        ]

    def learn_sightings(self):
        if not self.learner or self.learner.head != self.store.read_head():
            self.learner = VocabularyLearner(Settings(), self.files, self.store, embed_as_network)
        self.learner.process_sightings(self.make_sightings(self.random.randint(3, 8)))

    def apply_random_edit(self):
        choose, editor, vocabulary = self.random.choice, self.editor, self.store.load_latest()
        added = [c.id for c in vocabulary.listed_classes if c.origin != "seed"] or [1]
        class_id, other_id, name = choose(added), choose(added), choose([*WORDS, *"abcdefgh"])
        owned = {p.id for p in vocabulary.prototypes_by_class.get(class_id, [])}
        assigned = [i for i, p in read_placements(self.store).items() if p.prototype_id in owned]
        member_ids = self.random.sample(assigned, min(len(assigned), choose([1, 2, 6])))
        edits = {
            lambda: editor.edit_class(class_id, name=name): 2,
            lambda: editor.edit_class(class_id, parent_id=other_id): 3,
            lambda: editor.merge_class(class_id, other_id): 2,
            lambda: editor.confirm_class(choose(list(vocabulary.classes))): 2,
            lambda: editor.reject_class(class_id): 1,
            lambda: editor.split_class(class_id, member_ids, name): 2,
            lambda: editor.eject_members(class_id, member_ids): 1,
            lambda: editor.teach_class(
                name, other_id, self.make_sightings(2), self.files.fingerprint
            ): 1,
            lambda: editor.undo_version(choose(self.edits[-4:] or [1])): 6,
            lambda: editor.roll_back(self.random.randint(1, vocabulary.version)): 0.7,
            lambda: editor.purge_source(choose(self.sources), self.buffer): 0.7,
        }
        with suppress(EditError):
            [edit] = self.random.choices(list(edits), list(edits.values()))
            self.edits.append(edit().version)


def assert_invariants(simulation, vocabulary):
    listed = vocabulary.listed_classes
    assert len({c.name.casefold() for c in listed}) == len(listed)
    for node in listed:
        lineage = [node, *list_ancestors(vocabulary, node)]
        assert lineage[-1].id == 1 and all(ancestor.is_listed for ancestor in lineage)
    placements = read_placements(simulation.store)
    sizes = Counter(p.prototype_id for p in placements.values() if p.prototype_id)
    assert set(sizes) == {p.id for p in vocabulary.live_prototypes}
    for node in vocabulary.classes.values():
        assigned = vocabulary.prototypes_by_class.get(node.id, [])
        assert node.support == sum(sizes[p.id] for p in assigned)
        assert not (assigned and node.state in ("merged", "removed"))
    stored = read_sightings(simulation.store, placements)
    for prototype in vocabulary.live_prototypes:
        owned = [
            s for i, s in stored.items() if placements[i] == (SightingState.EXEMPLAR, prototype.id)
        ]
        assert (
            compute_prototype(prototype, owned, get_appearance_embedding).vector @ prototype.vector
            > 0.999
        )


@pytest.mark.parametrize("seed", range(3))
def test_random_edits_preserve_invariants_ids_and_decisions(store_env, files, seed):
    simulation = StoreSimulation(files, seed)
    for _ in range(4):
        simulation.learn_sightings()
    versions = {}
    for _ in range(70):
        before = simulation.store.load_latest()
        [step] = simulation.random.choices(
            [simulation.learn_sightings, simulation.apply_random_edit, simulation.reopen_store],
            [6, 14, 1],
        )
        step()
        after = simulation.store.load_latest()
        assert_invariants(simulation, after)
        versions[after.version] = after.classes
        assert all(after.classes[c.id].origin == c.origin for c in before.classes.values())
        assert all(id_ > max(before.classes) for id_ in after.classes.keys() - before.classes)
        if step != simulation.apply_random_edit:
            for old in (c for c in before.classes.values() if c.decisions):
                new = after.classes[old.id]
                assert [getattr(new, name) for name in DECIDED_FIELDS] == [
                    getattr(old, name) for name in DECIDED_FIELDS
                ]
    assert len(set(simulation.edits)) > 15
    assert {
        version: simulation.store.load_version(version).classes for version in versions
    } == versions
    simulation.store.close()


@pytest.mark.parametrize("seed", range(2))
def test_trained_classes_stay_valid_across_upgrades_and_downgrades(store_env, files, seed):
    simulation = StoreSimulation(files, seed)
    upgraded_files = build_upgraded_files(files, ["silo", "lighthouse", "airship"])
    vars(upgraded_files)["fingerprint"] = files.fingerprint  # no embedding is computed again
    simulation.models.append(upgraded_files)
    for _ in range(8):
        simulation.learn_sightings()
    simulation.editor.teach_class("silo", 1, simulation.make_sightings(2), files.fingerprint)
    simulation.reopen_store()
    assert read_changes(simulation.store, 2)[1].action == "adopt"
    for _ in range(70):
        [step] = simulation.random.choices(
            [simulation.learn_sightings, simulation.apply_random_edit, simulation.reopen_store],
            [5, 14, 2],
        )
        step()
        vocabulary, taxonomy = simulation.store.load_latest(), simulation.files.config.taxonomy
        assert_invariants(simulation, vocabulary)
        assert sorted(vocabulary.trained_words) == sorted(taxonomy.names)
        leaves = [vocabulary.classes[vocabulary.seed_ids[name]] for name in taxonomy.classes]
        assert {leaf.id for leaf in leaves} == vocabulary.trained_leaf_ids
        assert all(leaf.is_live and leaf.is_confirmed for leaf in leaves)
        if step == simulation.reopen_store:  # these edits may undo the versions that it made
            simulation.edits += range(max(1, vocabulary.version - 2), vocabulary.version)
        VocabularyExport.model_validate_json(export_vocabulary(simulation.store).model_dump_json())
    simulation.store.close()
