"""Reviews in Chromium: the Review page and the map's popup, then a tour on the shipped weights."""

import csv
import re

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from hsgdet.model.data.datasets import load_split
from tests.support.browser import get_button, list_accessibility_violations, open_dashboard
from tests.support.catalog import MAY, encode_scene, make_scene
from tests.support.processes import run_server

SCENE = encode_scene(make_scene([(118, 123), *((5 + 30 * i, 5) for i in range(8))]))


@pytest.fixture
def page(browser, shared_service):
    shared_service.store(SCENE, datetime=MAY, keep_imagery=True)
    with open_dashboard(browser, shared_service, "/#map") as (page, errors):
        yield page
        assert [error for error in errors if "Failed to load resource" not in error] == []
    shared_service.client.delete("/collections/site")


def open_review_page(page):
    page.get_by_role("link", name="Review").click()
    expect(page.get_by_role("article").first).to_be_focused()
    return page.get_by_role("article")


def list_answers(service):
    reviews = [d["review"] for d in service.get("/collections/site/reviews")["detections"]]
    return sorted((review["label"], review["accepted"]) for review in reviews)


def choose_class(page, name):
    page.get_by_role("dialog").get_by_role("combobox").select_option(name)
    page.locator("dialog button.primary").click()


def test_keys_answer_and_undo_across_batches(page, shared_service):
    cards = open_review_page(page)
    page.keyboard.type("xr")
    choose_class(page, "ship")
    expect(cards.nth(2)).to_be_focused()
    for _ in range(2):  # the second is a repeat of the held key
        page.keyboard.down("a")
    page.keyboard.up("a")
    expect(cards.nth(3)).to_be_focused()
    page.keyboard.type("aaaaaa")
    expect(page.locator("#estimate")).to_contain_text("9 of")
    expected = [("airplane", False), *[("airplane", True)] * 7, ("ship", True)]
    assert list_answers(shared_service) == expected
    precision = shared_service.get("/review?collection=site&label=airplane")["precision"]
    expect(page.locator("#estimate .figure")).to_have_text(f"{precision['estimate']:.0%}")
    assert list_accessibility_violations(page) == []

    get_button(page, "Next crops").press("Enter")
    expect(page.locator("#review-done")).to_be_visible()
    page.keyboard.press("u")
    expect(cards).to_be_focused()
    expect(page.locator("#estimate")).to_contain_text("8 of")


def test_double_click_answers_once_and_a_failed_answer_reopens_its_card(page, shared_service):
    first, second, *_ = open_review_page(page).all()
    get_button(first, "Reject").dblclick(delay=100)
    expect(first).to_contain_text("Rejected: not airplane")
    page.route("**/detections/*/review?", lambda route: route.abort(), times=1)
    second.press("a")
    expect(second).to_contain_text("Not saved: The server cannot be reached.")
    expect(get_button(second, "Accept")).to_be_visible()
    assert list_answers(shared_service) == [("airplane", False)]
    get_button(page, "All reviews").click()
    get_button(page.get_by_role("dialog"), "Undo").click()
    expect(page.get_by_role("dialog")).to_contain_text("Undone")
    get_button(page, "Close").click()
    expect(page.locator("#review-grid")).not_to_contain_text("Rejected")
    assert list_answers(shared_service) == []


def test_map_rejects_undoes_corrects_and_adds(page, shared_service):
    status, popup, view = (page.locator(f"#{n}") for n in ("map-status", "details", "map-view"))
    expect(status).to_contain_text("of 9")
    view.click()
    get_button(popup, "Reject").dblclick(delay=100)
    expect(status).to_contain_text("of 8")
    get_button(popup, "Undo review").click()
    expect(status).to_contain_text("of 9")

    def draw_box(left, top):
        """Draw a box of 60 x 30 screen pixels, relative to the centre of the view."""
        box = view.bounding_box()
        x, y = box["x"] + box["width"] / 2 + left, box["y"] + box["height"] / 2 + top
        page.mouse.click(x, y)
        page.mouse.click(x + 60, y + 30)

    get_button(popup, "Correct box").click()
    draw_box(-30, -15)
    expect(popup).to_contain_text("box corrected")
    get_button(page, "Add a missed object").click()
    draw_box(-200, 100)
    choose_class(page, "ship")
    expect(popup).to_contain_text("Added as ship")
    expect(page.locator("#map-classes")).to_contain_text("ship 1 of 1")
    [corrected] = shared_service.list_detections(label="airplane", min_score=1)
    [added] = shared_service.list_detections(label="ship")
    assert np.mean(corrected["polygon"], axis=0) == pytest.approx((128, 128), abs=1)
    assert added["length_m"] == pytest.approx(2 * added["width_m"], rel=0.05)
    assert added["box"][2] < 118 and added["box"][1] > 133


def test_upload_to_reviewed_layer(browser, data, store_env):
    images = load_split(data / "nwpu", "val")
    image = max(images, key=lambda image: list(image.labels).count("airplane"))
    scene = encode_scene(np.asarray(Image.open(image.path).convert("RGB")))
    with (
        run_server(store_env) as server,
        open_dashboard(browser, server, "/#jobs") as (page, errors),
    ):
        upload = {"name": "airport.tif", "mimeType": "", "buffer": scene}
        page.locator("#job-files").set_input_files(upload)
        get_button(page, "Start").click()
        expect(page.locator("#jobs .badge")).to_have_text("done")
        page.get_by_role("link", name="Review").click()
        card = page.get_by_role("article", name="airplane").first
        expect(card.locator("img")).to_have_js_property("naturalWidth", 256)
        card.press("x")
        page.keyboard.press("a")
        expect(page.get_by_role("article").nth(1)).to_contain_text("Accepted as airplane")
        expect(card).to_contain_text("Rejected")
        rejected_id = card.get_attribute("aria-label").split()[-1]
        count = server.get("/detections/counts?label=airplane")["total"]
        card.get_by_role("link", name="Map").click()
        expect(page.locator("#details")).to_contain_text("Rejected: not airplane")
        expect(page.locator("#map-classes li").first).to_have_text(re.compile(f"of {count}$"))
        page.locator("#map-scope").select_option("all")
        with page.expect_download() as download:
            get_button(page, "CSV").click()
        rows = csv.DictReader(download.value.path().read_text("utf-8").splitlines())
        scores = {row["id"]: float(row["score"]) for row in rows if row["label"] == "airplane"}
        assert (len(scores), list(scores.values()).count(1)) == (count, 1)
        assert rejected_id not in scores
        assert (errors, list_accessibility_violations(page)) == ([], [])
