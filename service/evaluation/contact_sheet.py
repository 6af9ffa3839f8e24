"""A contact sheet of discovered classes, as one HTML file."""

import base64
from collections.abc import Callable, Mapping, Sequence
from html import escape

import numpy as np

from hsgdet.service.curation.evidence import Member
from hsgdet.service.evaluation.discovery import ClassScore

_MAX_CROPS_PER_CLASS = 20
_HTML_HEAD = """<!doctype html><meta charset="utf-8"><title>Discovered classes</title>
<style>
body { font: 14px system-ui; margin: 16px } h2 { font-size: 15px; margin: 10px 0 2px }
small { font-weight: normal; color: #555 } img { width: 72px; height: 72px; margin-right: 2px }
</style>
<h1>Discovered classes</h1><p>Members are spread evenly from the most typical to the least.</p>
"""


def render_contact_sheet(
    classes: Sequence[ClassScore],
    members: Mapping[int, Sequence[Member]],
    encode_crop: Callable[[Member], bytes],
) -> str:
    parts = [_HTML_HEAD]
    for score in classes:
        fields = [" / ".join(score.path[1:-1]), f"{score.support} members"]
        if score.purity is not None:
            fields += [f"{score.purity:.0%} {score.kind}", "sound" if score.is_sound else "unsound"]
        caption = escape(" · ".join(filter(None, fields)))
        parts.append(f"<h2>{escape(score.name)} <small>{caption}</small></h2>")
        class_members = members[score.id]
        for rank in (
            np.linspace(0, len(class_members) - 1, min(_MAX_CROPS_PER_CLASS, len(class_members)))
            .round()
            .astype(int)
        ):
            data, source = (
                base64.b64encode(encode_crop(class_members[rank])).decode(),
                class_members[rank].filename,
            )
            parts.append(
                f'<img src="data:image/jpeg;base64,{data}" title="{escape(source or "")}">'
            )
    return "".join(parts)
