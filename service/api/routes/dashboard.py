"""The dashboard's static files. They hold no data, so they need no key."""

from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.staticfiles import StaticFiles
from starlette.types import Scope

_STATIC_DIRECTORY = Path(__file__).parents[2] / "dashboard"
# `mimetypes` reads the Windows registry, where other programs set `.js` to `text/plain`.
_MEDIA_TYPES = {
    ".css": "text/css; charset=utf-8",
    ".html": "text/html; charset=utf-8",
    ".js": "text/javascript; charset=utf-8",
    ".svg": "image/svg+xml",
}


class _DashboardFiles(StaticFiles):
    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        if media_type := _MEDIA_TYPES.get(Path(path).suffix):
            response.headers["Content-Type"] = media_type
        # Revalidate, so that a browser never mixes the modules of two releases.
        response.headers["Cache-Control"] = "no-cache"
        return response


def add_dashboard(app: FastAPI) -> None:
    static_files = _DashboardFiles(directory=_STATIC_DIRECTORY)

    @app.get("/", include_in_schema=False)
    async def get_index_page(request: Request) -> Response:
        return await static_files.get_response("index.html", request.scope)

    app.mount("/dashboard", static_files)
