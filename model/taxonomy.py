"""The hierarchical semantic graph of a model's trained classes (Eq. 1)."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

ROOT = "object"
NamePath = tuple[str, ...]


def collapse_chains(paths: Sequence[NamePath]) -> list[NamePath]:
    """Drop each ancestor that has one child and ends no path. The root stays."""
    children = defaultdict(set)
    for path in paths:
        for parent, child in pairwise(path):
            children[parent].add(child)
    kept = {ROOT} | {path[-1] for path in paths} | {n for n in children if len(children[n]) > 1}
    return [tuple(name for name in path if name in kept) for path in paths]


@dataclass(frozen=True)
class Taxonomy:
    """A tree whose leaves are the classes. Node 0 is the root, and parents precede children."""

    names: tuple[str, ...]
    parents: tuple[int | None, ...]

    @classmethod
    def from_paths(cls, paths: Iterable[NamePath]) -> "Taxonomy":
        paths = list(paths)
        classes = {path[-1] for path in paths}
        # A class that WordNet puts under another class becomes its sibling, to stay a leaf.
        leaves = [
            (*(name for name in path[:-1] if name not in classes), path[-1]) for path in paths
        ]
        parent_of: dict[str, str | None] = {ROOT: None}
        for path in sorted(collapse_chains(leaves)):
            parent_of.update(zip(path[1:], path, strict=False))
        names = tuple(parent_of)
        return cls(names, tuple(None if p is None else names.index(p) for p in parent_of.values()))

    @cached_property
    def leaves(self) -> list[int]:
        return [node for node in range(len(self.names)) if node not in self.parents]

    @cached_property
    def branches(self) -> list[int]:
        return [node for node in range(len(self.names)) if node in self.parents]

    @cached_property
    def classes(self) -> list[str]:
        return [self.names[node] for node in self.leaves]

    def get_node_path(self, node: int) -> list[int]:
        """Nodes from the root down to this one."""
        parent = self.parents[node]
        return [node] if parent is None else [*self.get_node_path(parent), node]
