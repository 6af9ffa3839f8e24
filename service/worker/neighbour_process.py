"""A nearest-neighbour index whose FAISS runs in a child process.

FAISS and PyTorch each bundle an OpenMP runtime, and loading both can abort a process. Discovery
without a server runs beside the torch runtime, or inside a user's program.
"""

from functools import partial
from typing import TYPE_CHECKING, Any, cast

from hsgdet.service.child_process import ChildProcess

if TYPE_CHECKING:
    from hsgdet.graph_store.sightings.clustering import NeighbourIndex


class _NeighbourIndexProxy:
    def __init__(self, width: int) -> None:
        factory = "hsgdet.graph_store.sightings.clustering:NeighbourIndex"
        self._child = ChildProcess("FAISS", factory, width)

    def __getattr__(self, method: str) -> partial[Any]:
        return partial(self._child.call, method)

    def __len__(self) -> int:
        return self._child.call("__len__")


def create_index_in_child(width: int) -> "NeighbourIndex":
    return cast("NeighbourIndex", _NeighbourIndexProxy(width))
