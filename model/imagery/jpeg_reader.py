"""Read a JPEG that has harmless irregularities, and still reject a damaged one."""

from collections.abc import Callable
from typing import Any

import rasterio

from hsgdet.model.arrays import FloatArray
from hsgdet.model.imagery.file_content import FileContent
from hsgdet.model.imagery.gdal_errors import GDAL_ERRORS, iter_causes
from hsgdet.model.imagery.jpeg import HARMLESS_WARNING, has_end_marker


class JpegReader:
    """A proxy for a JPEG dataset. GDAL makes all of libjpeg's warnings errors, or none."""

    def __init__(
        self,
        dataset: rasterio.DatasetReader,
        reopen: Callable[[], rasterio.DatasetReader],
        content: FileContent,
    ) -> None:
        self._dataset = dataset
        self._reopen = reopen
        self._content = content
        self._ignores_warnings = False

    def __getattr__(self, name: str) -> Any:  # noqa: ANN401 (rasterio is untyped)
        return getattr(self._dataset, name)

    def read(self, indexes: int | tuple[int, ...], **options: object) -> FloatArray:
        if not self._ignores_warnings:
            try:
                return self._dataset.read(indexes, **options)
            except GDAL_ERRORS as error:
                is_harmless = any(HARMLESS_WARNING.search(str(e)) for e in iter_causes(error))
                self._ignores_warnings = is_harmless and has_end_marker(self._content)
                # A decoder reports only its first warning, and misaligns its rows after an error.
                self._dataset.close()
                with self._configure_warnings():
                    self._dataset = self._reopen()
                if not self._ignores_warnings:
                    raise
        with self._configure_warnings():
            return self._dataset.read(indexes, **options)

    def _configure_warnings(self) -> rasterio.Env:
        return rasterio.Env(GDAL_ERROR_ON_LIBJPEG_WARNING=str(not self._ignores_warnings).upper())
