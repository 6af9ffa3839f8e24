"""The Map page in Chromium, on the block detector."""

import csv
import json
import re
from urllib.parse import quote

import pytest
from playwright.sync_api import expect

from hsgdet.service.settings import Settings
from tests.support.browser import (
    MARKUP_INJECTION,
    get_button,
    list_accessibility_violations,
    open_dashboard,
    serve_blocks,
)
from tests.support.catalog import JUNE, MAY, encode_scene, make_scene
from tests.support.doubles import BLUE, GREEN, encode_image
from tests.support.http_server import run_http_server

COLLECTION = f"{MARKUP_INJECTION}?#%"
COLLECTION_PATH = f"/collections/{quote(COLLECTION, safe='')}"
UNCHANGED_BLOCKS = [(118, 123), (5, 5), (230, 240, GREEN), (5, 240, BLUE)]
MAY_SCENE = encode_scene(make_scene([*UNCHANGED_BLOCKS, (60, 180), (180, 60)]))
JUNE_SCENE = encode_scene(make_scene([*UNCHANGED_BLOCKS, (230, 5, GREEN)]))
COUNT_PAINTED_PIXELS = """(selector) => [...document.querySelectorAll(selector)]
    .map((canvas) => canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data)
    .reduce((count, data) => count + new Uint32Array(data.buffer).filter(Boolean).length, 0)"""


@pytest.fixture
def page(browser, shared_service):
    for scene, date in ((MAY_SCENE, MAY), (JUNE_SCENE, JUNE)):
        shared_service.store(scene, collection=COLLECTION, datetime=date, keep_imagery=True)
    with open_dashboard(browser, shared_service, "/#map") as (page, errors):
        expect_status(page, "5 detections in view, of 5")
        yield page
        assert [error for error in errors if "Failed to load resource" not in error] == []
    shared_service.client.delete(COLLECTION_PATH)


def expect_status(page, text):
    expect(page.locator("#map-status")).to_have_text(text)


def download_text(page, format_name):
    with page.expect_download() as download:
        get_button(page, format_name).click()
    return download.value.path().read_text("utf-8")


def download_column(page, name):
    return sorted(row[name] for row in csv.DictReader(download_text(page, "CSV").splitlines()))


def test_downloads_hold_what_is_shown(page):
    page.get_by_role("checkbox", name="unknown").uncheck()
    expect(page.get_by_role("checkbox", name="unknown")).to_be_focused()
    assert download_column(page, "label") == ["airplane", "airplane", "ship", "ship"]
    get_button(page, "Zoom in").click()
    expect_status(page, "1 detection in view, of 4")
    [feature] = json.loads(download_text(page, "GeoJSON"))["features"]
    assert feature["properties"]["box"][0] == pytest.approx(118, abs=1)
    page.locator("#map-scope").select_option("all")
    assert len(download_column(page, "id")) == 4

    get_button(page, "Fit").click()
    page.get_by_label("Change since").select_option(MAY)
    page.get_by_role("checkbox", name="unchanged").uncheck()
    expect_status(page, "3 detections in view, of 3")
    assert download_column(page, "change") == ["appeared", "disappeared", "disappeared"]
    page.get_by_label("Shortest").fill("50")
    page.keyboard.press("Tab")
    expect_status(page, "0 detections in view, of 0")
    expect(get_button(page, "CSV")).to_be_disabled()


def test_download_is_refused_if_the_catalog_differs_from_the_screen(page, shared_service):
    summary = shared_service.get("/map")
    page.route("**/map?", lambda route: route.fulfill(json=summary))  # polling sees no change
    shared_service.store(encode_scene(make_scene([(60, 60)])), collection=COLLECTION, datetime=JUNE)
    get_button(page, "CSV").click()
    expect(page.locator("#toast")).to_contain_text("have changed")
    expect_status(page, "6 detections in view, of 6")
    assert len(download_column(page, "id")) == 6


def test_click_shows_crop_score_size_and_similar_objects(page):
    page.wait_for_function(COUNT_PAINTED_PIXELS, arg="canvas.imagery")
    page.locator("#map-view").click()
    popup = page.get_by_role("dialog", name="Detection")
    expect(popup).to_contain_text("Score0.90Size9.8 × 4.8 m")
    expect(popup.locator("img").first).to_have_js_property("naturalWidth", 256)
    expect(popup.locator(".similar button").first).to_be_visible()
    assert list_accessibility_violations(page) == []
    popup.locator(".similar button").first.click()
    expect(page.locator("#map-status")).to_have_text(re.compile("^[1-4] detections? in view"))
    page.keyboard.press("Escape")
    expect(page.locator("#map-view")).to_be_focused()
    page.keyboard.press("Enter")
    expect(popup).to_contain_text("Score")
    assert (page.title(), page.locator("img[src=x]").count()) == ("hsgdet", 0)


def test_image_without_georeference_is_shown_alone(page, shared_service):
    image = encode_image(make_scene([(118, 123, GREEN)]))
    [result] = shared_service.store(image, collection=COLLECTION, datetime=JUNE, keep_imagery=True)
    page.goto(f"/#map?collection={quote(COLLECTION)}&image={result['image_id']}")
    expect_status(page, "1 detection in view, of 1")
    page.wait_for_function(COUNT_PAINTED_PIXELS, arg="canvas.imagery")
    expect(get_button(page, "GeoJSON")).to_be_disabled()
    expect(page.locator("#map-download-note")).to_contain_text("need a georeference")
    assert download_column(page, "label") == ["ship"]
    page.locator("#map-view").click()
    expect(page.locator("#details")).to_contain_text("px")
    page.locator("#map-image").select_option("")
    expect_status(page, "5 detections in view, of 5")
    assert len(download_column(page, "id")) == 5


def test_failed_or_deleted_layer_leaves_nothing_stale(page):
    page.route("**/layer?*", lambda route: route.abort())
    page.locator("#map-date").select_option(MAY)
    expect(page.locator("#map-error")).to_have_text("The server cannot be reached.")
    assert page.evaluate(COUNT_PAINTED_PIXELS, "canvas.detections") == 0
    expect(get_button(page, "CSV")).to_be_disabled()
    page.unroute("**/layer?*")
    get_button(page, "Try again").click()
    expect_status(page, "6 detections in view, of 6")
    assert page.evaluate(COUNT_PAINTED_PIXELS, "canvas.detections") > 0

    get_button(page, "Delete imagery").click()
    get_button(page, "Delete").click()
    expect(page.locator("canvas.imagery")).to_have_count(0)
    expect_status(page, "6 detections in view, of 6")
    get_button(page, "Delete collection").click()
    get_button(page, "Delete").click()
    expect(page.locator("#no-collections")).to_be_visible()


def test_layer_over_the_limit_is_loaded_by_viewport(page, monkeypatch):
    monkeypatch.setattr("hsgdet.service.map.layer.MAX_LAYER_SIZE", 3)
    page.locator("#map-date").select_option(MAY)
    expect_status(page, "6 detections: too many to draw. Zoom in.")
    get_button(page, "Zoom in").click()
    expect_status(page, "3 detections in view")
    assert download_column(page, "label") == ["airplane"] * 3


def test_only_the_operators_base_map_is_requested(browser, page, files, tmp_path):
    urls = page.evaluate("performance.getEntriesByType('resource').map(({ name }) => name)")
    assert {url.split("/")[2] for url in urls} == {page.url.split("/")[2]}
    with run_http_server() as tile_server:
        options = {
            "base_map_url": tile_server.url + "/{z}/{x}/{y}.png",
            "base_map_attribution": MARKUP_INJECTION,
        }
        with serve_blocks(files, data_dir=tmp_path, **options) as service:
            service.store(MAY_SCENE)
            with open_dashboard(browser, service, "/#jobs") as (other_page, _):
                with other_page.expect_response(f"{tile_server.url}/**"):
                    other_page.get_by_role("link", name="Map").click()
                expect(other_page.locator("#map-attribution")).to_have_text(MARKUP_INJECTION)
    with pytest.raises(ValueError, match="HSGDET_BASE_MAP_URL"):
        Settings(base_map_url="https://host; script-src */{z}/{x}/{y}")
