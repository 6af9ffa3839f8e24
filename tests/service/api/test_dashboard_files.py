import mimetypes
from pathlib import Path

from fastapi import FastAPI
from fastapi.testclient import TestClient

from hsgdet.service.api.routes import dashboard

EXPECTED_TYPES = {
    ".css": "text/css",
    ".html": "text/html",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}


def test_media_types_are_independent_of_the_system_registry(monkeypatch):
    """With `nosniff`, a browser rejects a script or style sheet of another type."""
    mimetypes.init()
    for extension in EXPECTED_TYPES:
        monkeypatch.setitem(mimetypes.types_map, extension, "text/plain")
    dashboard.add_dashboard(app := FastAPI())
    client = TestClient(app)
    root = dashboard._STATIC_DIRECTORY
    paths = [f"/dashboard/{path.relative_to(root).as_posix()}" for path in root.rglob("*.*")]
    for path in ("/", *paths):
        headers = client.get(path).raise_for_status().headers
        assert headers["content-type"].split(";")[0] == EXPECTED_TYPES[Path(path).suffix or ".html"]
        assert headers["cache-control"] == "no-cache"
