"""Write and load labelled sets."""

from functools import partial

from hsgdet.model.data.datasets import load_split

load_whole_split = partial(load_split, hold_out=False)
"""Reads a set with no splits in full."""


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return directory
