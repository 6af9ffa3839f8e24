"""A test double for a later model, whose taxonomy has more classes than the shipped one."""

from dataclasses import replace

from hsgdet.model.embeddings import get_semantic_embedding
from hsgdet.model.taxonomy import Taxonomy
from tests.support.doubles import BlockRuntime, get_word_vector


def build_upgraded_files(files, new_classes):
    classes = dict.fromkeys([*files.config.taxonomy.classes, *new_classes])
    taxonomy = Taxonomy.from_paths(map(files.lexicon.get_path, classes))
    upgraded = replace(files, config=files.config.model_copy(update={"taxonomy": taxonomy}))
    vars(upgraded)["fingerprint"] = "upgraded"  # overrides the cached property
    return upgraded


class UpgradedRuntime(BlockRuntime):
    """It detects the blocks of `kind` as a trained class, with `confidence`."""

    def __init__(self, files, kind, confidence=1):
        super().__init__(files)
        self.kind, self.confidence = kind, confidence

    def _compute_outputs(self, pixels):
        outputs, taxonomy = super()._compute_outputs(pixels), self.files.config.taxonomy
        rows = (
            get_semantic_embedding(outputs.embeddings) @ get_word_vector(self.files, self.kind)
            > 0.99
        )
        *branches, leaf = taxonomy.get_node_path(taxonomy.names.index(self.kind))
        for branch in branches:
            outputs.confidence[rows, branch] = 1
        outputs.confidence[rows, leaf] = self.confidence
        outputs.class_scores[rows, taxonomy.leaves.index(leaf)] = (
            self.confidence * outputs.objectness[rows]
        )
        return outputs
