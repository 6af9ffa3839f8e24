"""Scores as lines for a terminal."""

from collections.abc import Iterator, Mapping

from hsgdet.model.open_world_metrics import BOXES_PER_TILE, TILE_SIZE
from hsgdet.service.evaluation.detection import OpenWorldScores
from hsgdet.service.evaluation.discovery import DiscoveryScores
from hsgdet.service.evaluation.precision import AveragePrecisions
from hsgdet.service.evaluation.run import Scores


def format_summary(scores: Scores) -> Iterator[str]:
    hidden = scores.open_world.hidden if scores.open_world else []
    decoder, oriented = scores.decoder, scores.decoder.oriented
    columns: dict[str, AveragePrecisions] = {"decoder": decoder, "dense head": scores.dense_head}
    if oriented:
        columns["oriented"] = oriented
    yield f"{'AP50':32}" + "".join(f"{title:>12}" for title in columns)
    for name in decoder.ap50:
        if name not in hidden:
            yield _format_row(name, *(column.ap50[name] for column in columns.values()))
    yield _format_row("mean", *(column.map50 for column in columns.values()))
    yield _format_row("11-point mean (VOC07)", *(column.voc07_map50 for column in columns.values()))
    if scores.open_world:
        yield from _format_open_world(scores.open_world)
    if scores.discovery:
        yield from _format_discovery(scores.discovery)


def _format_open_world(scores: OpenWorldScores) -> Iterator[str]:
    yield ""
    yield f"Not classes of this model: {', '.join(scores.hidden)}"
    for count, recall in scores.unknown_recall.items():
        yield _format_row(f"unknown recall at {count} boxes", recall)
    yield _format_row(
        f"  at {BOXES_PER_TILE} per {TILE_SIZE} px tile", scores.unknown_recall_per_tile
    )
    yield _format_row("unknown AP50", scores.unknown_ap50)
    yield _format_row("wilderness impact", scores.wilderness_impact)
    yield f"{'A-OSE':32}{scores.open_set_errors:12}"
    measures: dict[str, Mapping[str, float | None]] = {
        "text alignment": scores.text_alignment or {},
        "semantic coherence": scores.semantic_coherence,
    }
    for title, cosines in measures.items():
        yield from (f"{f'{title}, {k}':32}{v:12.2f}" for k, v in cosines.items() if v is not None)


def _format_discovery(scores: DiscoveryScores) -> Iterator[str]:
    yield ""
    yield f"{f'Classes from {scores.streamed} images':32}{'support':>12}{'purity':>12}"
    for class_score in scores.classes:
        assessment = (
            f"{class_score.kind}, {'sound' if class_score.is_sound else 'unsound'}"
            if class_score.kind
            else ""
        )
        purity = _format_percent(class_score.purity)
        yield f"{class_score.name:32}{class_score.support:12}{purity}  {assessment}".rstrip()
    if scores.hidden:
        yield ""
        yield f"{'After discovery':32}{'AP50':>12}"
        for name, hidden in scores.hidden.items():
            how = f"as '{hidden.found_as}'" if hidden.found_as else "not discovered"
            more = f", and {hidden.duplicates} more" if hidden.duplicates else ""
            yield f"{_format_row(name, hidden.ap50)}  {how}{more}"
        yield _format_row("mean", scores.map50)


def _format_row(title: str, *fractions: float | None) -> str:
    return f"{title:32}" + "".join(map(_format_percent, fractions))


def _format_percent(fraction: float | None) -> str:
    return f"{'-':>12}" if fraction is None else f"{100 * fraction:12.1f}"
