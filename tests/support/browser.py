"""Serve the dashboard, and drive it in Chromium."""

import threading
from contextlib import contextmanager

import httpx
import uvicorn
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect

from tests.support.catalog import CatalogHarness
from tests.support.doubles import RotatedBlockRuntime, open_block_service
from tests.support.processes import find_free_port, wait_until

MARKUP_INJECTION = '=<img src=x onerror="document.title=1">\'" 塔'
expect.set_options(timeout=60_000)


@contextmanager
def serve_app(app):
    """Serve from a thread, and yield the URL. The caller has run the app's lifespan."""
    config = uvicorn.Config(app, port=find_free_port(), lifespan="off", log_config=None)
    server = uvicorn.Server(config)
    (thread := threading.Thread(target=server.run)).start()
    try:
        wait_until(lambda: server.started, 30, "uvicorn")
        yield f"http://127.0.0.1:{config.port}"
    finally:
        server.should_exit = True
        thread.join()


@contextmanager
def serve_blocks(files, runtime=None, **options):
    runtime = runtime or RotatedBlockRuntime(files)
    with (
        open_block_service(files, runtime, **options) as (client, pipeline),
        serve_app(client.app) as url,
        httpx.Client(base_url=url, timeout=60, trust_env=False) as http_client,
    ):
        yield CatalogHarness(http_client, pipeline)


@contextmanager
def open_dashboard(browser, server, path="/"):
    with browser.new_context(base_url=str(server.client.base_url), has_touch=True) as context:
        page, errors = context.new_page(), []
        page.on("console", lambda line: line.type == "error" and errors.append(line.text))
        page.on("pageerror", lambda error: errors.append(error.message))
        page.goto(path)
        yield page, errors


def get_button(parent, name):
    return parent.get_by_role("button", name=name, exact=True)


def refresh_page(page):
    """Poll the server now, rather than after the polling interval."""
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


def list_accessibility_violations(page):
    violations = Axe().run(page).response["violations"]
    return [(v["id"], [node["target"] for node in v["nodes"]]) for v in violations]
