"""A client of a running service."""

from pathlib import Path
from typing import Any, Self, Unpack

import httpx

from hsgdet.service.python_api.inputs import (
    DetectKeywords,
    ImageInput,
    normalize_image,
    parse_options,
)
from hsgdet.service.python_api.result import DetectionResult
from hsgdet.service.schemas import DetectReply

_REFERENCE_EXTENSIONS = {".vrt", ".json", ".geojson"}


class ServiceError(RuntimeError):
    """The service responded with an error status."""

    def __init__(self, status_code: int, detail: str) -> None:
        super().__init__(status_code, detail)
        self.status_code = status_code
        self.detail = detail

    def __str__(self) -> str:
        return f"HTTP {self.status_code}: {self.detail}"


class Client:
    """Detects objects through `POST /detect`.

    Args:
        url: the service's base URL.
        api_key: sent as a bearer token.
        timeout: seconds for each of connecting, writing and reading; None disables it.
        **options: defaults for `detect`. As in the HTTP API, `learn` defaults to True.
    """

    def __init__(
        self,
        url: str = "http://localhost:8000",
        *,
        api_key: str | None = None,
        timeout: float | None = 300,
        **options: Unpack[DetectKeywords],
    ) -> None:
        parse_options(options)
        self._default_options = options
        headers = {"Authorization": f"Bearer {api_key.strip()}"} if api_key else {}
        self._http = httpx.Client(base_url=url, headers=headers, timeout=timeout)

    def detect(self, image: ImageInput, **options: Unpack[DetectKeywords]) -> DetectionResult:
        """Upload one image and return its detections, by descending score.

        Args:
            image: a path, a URL, a STAC item, the bytes of an image file, or a (height, width,
                channels) RGB array. This process fetches a URL, and converts a VRT to GeoTIFF.
            **options: override the constructor's for this call.

        Raises:
            ServiceError: the service rejected the request.
            httpx.TransportError: the connection failed or timed out.
            ValueError: an option or the array is invalid.
        """
        query = parse_options(self._default_options | options).model_dump(exclude_unset=True)
        content = normalize_image(image)
        if isinstance(content, bytes):
            response = self._http.post("/detect", params=query, content=content)
        elif isinstance(content, Path) and content.suffix.lower() not in _REFERENCE_EXTENSIONS:
            filename = content.name.encode(errors="backslashreplace").decode()
            response = self._upload_file(filename, content, query)
        else:
            from hsgdet.service.sources.export import export_image  # deferred: it loads GDAL

            with export_image(content) as exported:
                response = self._upload_file(exported.name, exported.path, exported.options | query)
        if not response.is_success:
            raise ServiceError(response.status_code, _read_error_detail(response))
        reply = DetectReply.model_validate_json(response.content)
        return DetectionResult(
            **dict(reply.results[0]), model=reply.model, vocabulary_version=reply.vocabulary_version
        )

    def _upload_file(self, filename: str, path: Path, query: dict[str, Any]) -> httpx.Response:
        with path.open("rb") as file:
            return self._http.post("/detect", params=query, files={"file": (filename, file)})

    def close(self) -> None:
        """Close the connection pool."""
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _read_error_detail(response: httpx.Response) -> str:
    try:
        return str(response.json()["detail"])
    except (ValueError, KeyError, TypeError):  # a proxy's error page
        return response.reason_phrase
