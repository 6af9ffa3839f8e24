"""Open-world object detection in aerial imagery.

The public names are imported on first use, so `import hsgdet` loads no dependency.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["Client", "Detection", "DetectionResult", "Detector", "ImageError", "ServiceError"]

_MODULES_BY_NAME = {
    "Client": "hsgdet.service.python_api.client",
    "Detection": "hsgdet.service.schemas",
    "DetectionResult": "hsgdet.service.python_api.result",
    "Detector": "hsgdet.service.python_api.detector",
    "ImageError": "hsgdet.model.imagery.errors",
    "ServiceError": "hsgdet.service.python_api.client",
}

if TYPE_CHECKING:
    from hsgdet.model.imagery.errors import ImageError
    from hsgdet.service.python_api.client import Client, ServiceError
    from hsgdet.service.python_api.detector import Detector
    from hsgdet.service.python_api.result import DetectionResult
    from hsgdet.service.schemas import Detection

    __version__: str
else:

    def __getattr__(name: str) -> object:
        if name == "__version__":
            return import_module("importlib.metadata").version(__name__)
        if name not in _MODULES_BY_NAME:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_MODULES_BY_NAME[name]), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__, "__version__"]
