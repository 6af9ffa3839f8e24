"""Discovered classes, scored against held-out labels."""

from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean

from pydantic import BaseModel

from hsgdet.graph_store.vocabulary.snapshot import Vocabulary, VocabularyClass
from hsgdet.model.boxes import as_boxes, compute_pairwise_iou
from hsgdet.model.data.images import LabelledImage
from hsgdet.model.lexicon.lexicon import Lexicon
from hsgdet.model.metrics import ScoredBoxes
from hsgdet.service.curation.evidence import Member
from hsgdet.service.evaluation.precision import score_known_classes

_ON_OBJECT_IOU = 0.3
_MIN_PURITY = 0.8
_MIN_SCORED_MEMBERS = 5


class ClassScore(BaseModel):
    id: int
    name: str
    path: list[str]
    support: int
    is_named: bool
    kind: str | None = None
    """The majority ground-truth label of its members, or None if there is no majority."""
    purity: float | None = None
    is_named_rightly: bool | None = None
    is_sound: bool | None = None


class HiddenScore(BaseModel):
    found_as: str | None
    """The largest discovered class with this majority label."""
    is_named_rightly: bool
    duplicates: int
    ap50: float
    oriented_ap50: float | None


class DiscoveryScores(BaseModel):
    streamed: int
    classes: list[ClassScore]
    hidden: dict[str, HiddenScore]
    map50: float | None


def score_classes(
    vocabulary: Vocabulary,
    members: Mapping[int, Sequence[Member]],
    ground_truth: Mapping[str, LabelledImage],
    lexicon: Lexicon,
) -> list[ClassScore]:
    """Score each class, and sort by descending support.

    Args:
        members: by class id.
        ground_truth: each streamed image, by its digest.
    """
    scores = [
        _score_class(vocabulary, vocabulary.classes[id_], class_members, ground_truth, lexicon)
        for id_, class_members in members.items()
    ]
    label_counts = Counter(score.kind for score in scores)
    for score in scores:
        if score.purity is not None:
            has_valid_name = score.is_named_rightly or not score.is_named
            score.is_sound = (
                has_valid_name and score.purity >= _MIN_PURITY and label_counts[score.kind] == 1
            )
    return sorted(scores, key=lambda score: -score.support)


def score_discovery(
    classes: list[ClassScore],
    streamed: int,
    images: Sequence[LabelledImage],
    predictions: Sequence[ScoredBoxes],
    hidden: Sequence[str],
    lexicon: Lexicon,
) -> DiscoveryScores:
    """Score each hidden class by the largest discovered class of its label, under any name.

    A class whose members have no labels counts for the label that its name is, or is a hyponym of.
    """
    classes_by_label = {
        name: [c for c in classes if name in ([c.kind] if c.kind else lexicon.get_path(c.name))]
        for name in hidden
    }
    label_by_class_name = {
        matching_classes[0].name: name
        for name, matching_classes in classes_by_label.items()
        if matching_classes
    }
    renamed = [
        p._replace(labels=[label_by_class_name.get(label, "") for label in p.labels])
        for p in predictions
    ]
    precisions = score_known_classes(images, renamed)
    scores = {
        name: HiddenScore(
            found_as=matching_classes[0].name if matching_classes else None,
            is_named_rightly=any(name in lexicon.get_path(c.name) for c in matching_classes[:1]),
            duplicates=len(matching_classes[1:]),
            ap50=precisions.ap50[name],
            oriented_ap50=precisions.oriented.ap50[name] if precisions.oriented else None,
        )
        for name, matching_classes in classes_by_label.items()
    }
    mean = fmean(score.ap50 for score in scores.values()) if scores else None
    return DiscoveryScores(streamed=streamed, classes=classes, hidden=scores, map50=mean)


def _score_class(
    vocabulary: Vocabulary,
    node: VocabularyClass,
    members: Sequence[Member],
    ground_truth: Mapping[str, LabelledImage],
    lexicon: Lexicon,
) -> ClassScore:
    score = ClassScore(
        id=node.id,
        name=node.name,
        path=vocabulary.get_path(node.id),
        support=node.support,
        is_named=node.word is not None,
    )
    labels = Counter(filter(None, (_find_true_label(m, ground_truth[m.source]) for m in members)))
    for label, count in labels.most_common(1):
        scored_count = sum(label in ground_truth[m.source].labelled_classes for m in members)
        if scored_count >= _MIN_SCORED_MEMBERS and 2 * count > scored_count:
            score.kind, score.purity = label, count / scored_count
            score.is_named_rightly = label in lexicon.get_path(node.name)
    return score


def _find_true_label(member: Member, image: LabelledImage) -> str | None:
    [overlaps] = compute_pairwise_iou(as_boxes(member.box), image.boxes)
    return image.labels[overlaps.argmax()] if overlaps.max(initial=0) >= _ON_OBJECT_IOU else None
