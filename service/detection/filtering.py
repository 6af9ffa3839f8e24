"""Select detections by label and status."""

from collections.abc import Callable, Iterable

from hsgdet.graph_store.vocabulary.snapshot import Vocabulary
from hsgdet.service.options import FilterOptions
from hsgdet.service.schemas import Detection

_UNKNOWN_LABEL = "unknown"


class UnknownLabelError(ValueError):
    """A `label` filter names no class of the vocabulary."""


def resolve_labels(labels: Iterable[str], vocabulary: Vocabulary) -> tuple[set[str], bool]:
    """Return the names of the classes in `labels`, and whether "unknown" is among them.

    Raises:
        UnknownLabelError: `vocabulary` has no class of that name, in any letter case.
    """
    names, selects_unknown = set(), False
    for label in labels:
        selects_unknown |= label.casefold() == _UNKNOWN_LABEL
        if node := vocabulary.find_by_name(label):
            names.add(node.name)
        elif label.casefold() != _UNKNOWN_LABEL:
            raise UnknownLabelError(
                f"label {label!r} is not a class of vocabulary version {vocabulary.version}; "
                "GET /vocabulary or `hsgdet vocabulary list` gives the names"
            )
    return names, selects_unknown


def build_detection_filter(
    options: FilterOptions, vocabulary: Vocabulary
) -> Callable[[Detection], bool]:
    """A predicate that is true of detections with any of the labels and any of the statuses.

    A label selects its class and all descendants, including those that are reported in
    `subclass`. Only the label "unknown" selects unknown objects. Raises UnknownLabelError.
    """
    names, selects_unknown = resolve_labels(options.label, vocabulary)

    def is_selected(detection: Detection) -> bool:
        if options.status and detection.status not in options.status:
            return False
        if not options.label:
            return True
        if detection.status == "unknown":
            return selects_unknown
        subclass = vocabulary.find_by_name(detection.subclass) if detection.subclass else None
        return not names.isdisjoint(
            vocabulary.get_path(subclass.id) if subclass else detection.path
        )

    return is_selected
