import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.support.browser import serve_blocks


@pytest.fixture(scope="module")
def browser():
    if not (executable := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable)


@pytest.fixture(scope="module")
def shared_service(files, tmp_path_factory):
    with serve_blocks(files, data_dir=tmp_path_factory.mktemp("dashboard")) as service:
        yield service
