"""Create the editor that the API and the CLI share."""

from functools import cache

from hsgdet.graph_store.editing.editor import VocabularyEditor
from hsgdet.graph_store.vocabulary.store import VocabularyStore
from hsgdet.model.adapter.weights import Adapter
from hsgdet.model.artifact import ModelFiles
from hsgdet.model.class_naming import ClassNamer
from hsgdet.model.embeddings import get_appearance_embedding


def create_editor(store: VocabularyStore, files: ModelFiles) -> VocabularyEditor:
    # Few edits need the namer, and it takes milliseconds to build.
    get_namer = cache(lambda: ClassNamer.from_model(files))
    return VocabularyEditor(
        store,
        get_appearance_embedding,
        lambda clip_vector: get_namer().predict_name(clip_vector).name,
        lexicon_words=files.lexicon.word_indices,
        renumber_adapter=lambda weights, class_ids: (
            Adapter.from_tensors(Adapter(weights).load_tensors(), class_ids).data
        ),
    )
