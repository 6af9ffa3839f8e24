"""From a discovered class to a searched layer in Chromium, on the block detector."""

import json
import re
import zipfile

import pytest
from playwright.sync_api import expect

from hsgdet.graph_store.adapters.inputs import read_class_inputs
from hsgdet.service.adapters.training import record_failure
from tests.support.adapters import AdapterHarness, FakeTrainer, train_pending
from tests.support.browser import (
    get_button,
    list_accessibility_violations,
    open_dashboard,
    refresh_page,
    serve_blocks,
)
from tests.support.catalog import encode_scene, make_scene
from tests.support.doubles import KINDS


@pytest.fixture
def site(files, tmp_path):
    with serve_blocks(files, data_dir=tmp_path) as service:
        site = AdapterHarness(service.client, service.pipeline)
        site.store(
            encode_scene(make_scene([(112, 112), (48, 48, KINDS["pond"])])), keep_imagery=True
        )
        yield site


def drag_in(page, element, start, end):
    """Drag between two points, given as fractions of the element's width and height."""
    box = element.bounding_box()
    for (x, y), action in ((start, page.mouse.down), (end, page.mouse.up)):
        page.mouse.move(box["x"] + x * box["width"], box["y"] + y * box["height"])
        action()


def fail_training(site):
    store = site.pipeline.store
    inputs = read_class_inputs(store, vocabulary := store.load_latest())
    record_failure(store, vocabulary, inputs, MemoryError("out of memory"))


def test_corrected_boxes_train_a_class_and_stored_imagery_is_searched(browser, site):
    site.learn_classes(lighthouse=range(6))
    with open_dashboard(browser, site, "/#vocabulary") as (page, errors):
        card, dialog = page.get_by_role("article", name="lighthouse"), page.get_by_role("dialog")
        get_button(card, "Correct 5 boxes").click()
        drag_in(page, dialog.locator("svg"), (0.3, 0.4), (0.7, 0.6))
        get_button(dialog, "Cancel").click()
        card.press("b")
        expect(dialog).to_contain_text("1 of 5 boxes done")  # the drawn box outlasts Cancel
        assert list_accessibility_violations(page) == []
        for _ in range(4):  # the button ignores a press while the next crop loads
            expect(dialog.locator("svg image")).to_have_attribute("href", re.compile("^blob:"))
            get_button(dialog, "The box is right").press("Enter")
        expect(dialog).to_contain_text("5 boxes done: enough to train")
        get_button(dialog, "Train").dblclick()
        expect(card).to_contain_text("Training… · 5 examples")
        page.get_by_role("link", name="Monitor").click()
        expect(page.locator("#facts")).to_contain_text("Classes awaiting training1")

        page.get_by_role("link", name="Vocabulary").click()
        train_pending(site, FakeTrainer(is_missing=True))
        refresh_page(page)
        expect(card).to_contain_text("Still not detected: 5 examples")
        expect(card.locator(".undetected img")).to_have_count(5)
        assert list_accessibility_violations(page) == []
        get_button(card, "Search stored imagery").dblclick()
        page.get_by_role("link", name="Progress").click()
        job = page.locator("#jobs > li")
        expect(job).to_contain_text("1 of 1 image searched again. 1 detection: lighthouse 1")
        job.get_by_role("link", name="Open on the map").click()
        expect(page.locator("#map-classes")).to_contain_text("lighthouse 1 of 1")

        site.teach("lighthouse", 7, "lighthouse")
        fail_training(site)
        page.get_by_role("link", name="Vocabulary").click()
        expect(card).to_contain_text("Training failed · 6 examples. MemoryError: out of memory")
        assert errors == []


def test_area_is_marked_exported_and_deleted(browser, site):
    with open_dashboard(browser, site, "/#map") as (page, _):
        dialog, view = page.get_by_role("dialog"), page.locator("#map-view")
        expect(page.locator("#map-status")).to_contain_text("of 2")
        get_button(page, "Mark a labelled area").click()
        box = view.bounding_box()
        for offset in (-100, 100):
            view.click(position={"x": box["width"] / 2 + offset, "y": box["height"] / 2 + offset})
        dialog.get_by_label("Class", exact=False).first.select_option("airplane")
        get_button(dialog, "Mark").click()
        expect(dialog).to_contain_text("The area has unreviewed detections of airplane")
        dialog.get_by_label("If it has unreviewed").select_option("accept")
        get_button(dialog, "Mark").click()
        expect(view.locator(".labelled-area")).to_have_count(1)
        assert list_accessibility_violations(page) == []

        get_button(page.locator("#map-page"), "Export dataset").click()
        with page.expect_download() as download:
            get_button(dialog, "Export").click()
        with zipfile.ZipFile(download.value.path()) as archive:
            [labels] = [json.loads(archive.read(n)) for n in archive.namelist() if ".json" in n]
        assert len(labels["annotations"]) == 1
        assert labels["images"][0]["not_exhaustive_category_ids"] == []
        page.get_by_role("button", name="Delete the area airplane").click()
        expect(view.locator(".labelled-area")).to_have_count(0)
        assert site.query("/collections/site/labelled-areas")["areas"] == []
