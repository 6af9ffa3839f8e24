"""The dashboard in Chromium: one tour on the shipped weights, then cases on the block detector."""

import csv
import re

import pytest
from playwright.sync_api import expect

from hsgdet.graph_store.worker_status import Progress, WorkerStatus, write_worker_status
from hsgdet.model.data.datasets import load_split
from tests.support.browser import MARKUP_INJECTION, get_button, open_dashboard, serve_blocks
from tests.support.doubles import (
    GREEN,
    draw_polygons,
    encode_image,
    make_image,
    make_rectangle,
    make_tile,
)
from tests.support.processes import run_server, wait_until


def teach_by_keyboard(page, name):
    page.get_by_label("Draw boxes").check()
    page.locator("#viewer").press("Enter")
    page.get_by_label("Class name").fill(name)
    page.keyboard.press("Enter")
    expect(page.locator("#toast")).to_contain_text("Taught")


def test_upload_discover_rename_merge_undo_reject_reload(browser, data, embedded_env):
    images = [image.path for image in load_split(data / "wind_turbines", "train")]
    with run_server(embedded_env) as server, open_dashboard(browser, server) as (page, errors):
        upload = {
            "name": f"{MARKUP_INJECTION}.png",
            "mimeType": "",
            "buffer": images[0].read_bytes(),
        }
        page.locator("#files").set_input_files(upload)
        expect(page.locator("#progress")).to_have_text("Searched 1 image")
        stats = server.get("/stats")
        assert stats["buffer"]["pending"] + stats["worker"]["learned"] == 0
        with page.expect_download() as download:
            page.get_by_role("button", name="CSV").click()
        assert download.value.path().read_text("utf-8").startswith("filename,")

        page.get_by_label("Learn from these images").check()
        page.locator("#files").set_input_files(images[:85])
        expect(page.locator("#progress")).to_have_text("Searched 85 images")
        server.wait_until_drained()
        teach_by_keyboard(page, "field corner")

        page.get_by_role("link", name="Vocabulary").click()
        turbine = page.get_by_role("article", name="wind turbine")
        expect(turbine.locator("img").first).to_have_js_property("naturalWidth", 224)
        turbine.press("r")
        page.keyboard.insert_text(MARKUP_INJECTION)
        page.keyboard.press("Enter")
        expect(page.locator(".card h3").get_by_text(MARKUP_INJECTION)).to_be_visible()

        corner = page.get_by_role("article", name="field corner")
        corner.get_by_role("button", name="Merge").click()
        page.get_by_role("combobox", name="Into").select_option(label=MARKUP_INJECTION)
        page.get_by_role("dialog").get_by_role("button", name="Merge").click()
        expect(corner).to_have_count(0)
        page.locator("#toast").get_by_role("button", name="Undo").click()
        corner.press("x")
        expect(corner).to_have_count(0)

        page.reload()
        expect(page.locator("#tree").get_by_text(MARKUP_INJECTION)).to_be_visible()
        expect(page.locator("#history li").first).to_contain_text("Rejected 'field corner'")
        expect(corner).to_have_count(0)
        page.get_by_role("button", name="Add by name").click()
        page.keyboard.insert_text("silo")
        page.keyboard.press("Enter")
        expect(page.get_by_role("article", name="silo")).to_contain_text("0 objects")
        page.get_by_role("link", name="Monitor").click()
        expect(page.locator("#facts")).to_contain_text("Healthy")
        expect(page.locator(".chart .mark").first).to_be_attached()
        assert (errors, page.title(), page.locator("img[src=x]").count()) == ([], "hsgdet", 0)


@pytest.fixture
def block_service(shared_service):
    shared_service.post_json("/vocabulary/rollback", version=1)
    return shared_service


@pytest.fixture
def page(browser, block_service):
    with open_dashboard(browser, block_service) as (page, errors):
        yield page
        assert [error for error in errors if "Failed to load resource" not in error] == []


def make_upload(name, seed=0):
    return {"name": name, "mimeType": "", "buffer": encode_image(make_tile(seed, "silo"))}


def open_uploads(page, *uploads, summary=None):
    page.locator("#files").set_input_files(uploads)
    expect(page.locator("#progress")).to_contain_text(summary or f"Searched {len(uploads)} image")


def drag_box(page, start, end):
    """Drag between two points, given in the image's pixels."""
    start, end = convert_to_screen(page, [start, end])
    page.mouse.move(*start)
    page.mouse.down()
    page.mouse.move(*end)
    page.mouse.up()


def convert_to_screen(page, points):
    return page.locator("#viewer").evaluate(
        """(viewer, points) => points
          .map((point) => new DOMPoint(...point).matrixTransform(viewer.getScreenCTM()))
          .map(({ x, y }) => [x, y])""",
        points,
    )


def add_classes(service, *names, parent_id=None):
    replies = [service.post_json("/vocabulary", name=name, parent_id=parent_id) for name in names]
    return [reply["class"]["id"] for reply in replies]


def hold_requests(page, pattern):
    """Return the list of intercepted POST requests' routes, which the caller continues."""
    routes = []
    page.route(pattern, lambda r: routes.append(r) if r.request.method == "POST" else r.continue_())
    return routes


def wait_for_route(page, routes):
    wait_until(lambda: page.wait_for_timeout(1) or routes, 60, "the request")
    return routes[0]


def test_download_holds_the_visible_detections_of_every_image(page):
    open_uploads(page, make_upload("a.png"), make_upload("b.png", 1))
    page.locator("#counts").get_by_label("unknown").uncheck()
    expect(page.locator("#viewer polygon")).to_have_count(1)
    expect(get_button(page, "GeoJSON")).to_be_disabled()
    expect(page.locator("#download-note")).to_contain_text("a georeference, which a.png lacks")
    for scope, filenames in (("all", ["a.png", "b.png"]), ("selected", ["a.png"])):
        page.locator("#scope").select_option(scope)
        expect(page.locator("#download-note")).to_contain_text(f"holds {len(filenames)} detection")
        with page.expect_download() as download:
            get_button(page, "CSV").click()
        rows = csv.DictReader(download.value.path().read_text("utf-8-sig").splitlines())
        assert [(r["filename"], r["label"]) for r in rows] == [(n, "airplane") for n in filenames]
    page.locator("#counts").get_by_label("airplane").uncheck()
    expect(get_button(page, "CSV")).to_be_disabled()


def test_second_click_does_not_act_again_and_focus_is_kept(block_service, page):
    add_classes(block_service, "silo", "pond")
    page.get_by_role("link", name="Vocabulary").click()
    expect(get_button(page, "Reject")).to_have_count(2)
    # The second click of a slow double click lands on whatever has replaced the button.
    for parent, name, summary, expected in (
        ("#cards", "Reject", "Rejected 'silo'", {"pond": 0}),
        ("#history", re.compile("^Undo"), "Undid version", {"silo": 0, "pond": 0}),
    ):
        get_button(page.locator(parent), name).first.click()
        expect(page.locator("#history li").first).to_contain_text(summary)
        expect(page.locator(".card h3")).to_have_count(len(expected))
        assert page.evaluate("document.activeElement.tagName") != "BODY"
        page.mouse.down(click_count=2), page.mouse.up(click_count=2)
        page.evaluate("fetch('stats')")  # it follows any request that the click sent
        assert block_service.get_added_classes() == expected


def test_cancel_takes_back_an_addition_in_progress(block_service, page):
    page.get_by_role("link", name="Vocabulary").click()
    routes = hold_requests(page, re.compile(r"/vocabulary\?"))
    get_button(page, "Add by name").click()
    page.keyboard.insert_text("silo")
    page.keyboard.press("Enter"), page.keyboard.press("Enter")
    route = wait_for_route(page, routes)
    get_button(page, "Cancel").click()
    route.continue_()
    expect(page.locator("#toast")).to_have_text("Cancelled")
    assert (len(routes), block_service.get_added_classes()) == (1, {})


def test_drawn_boxes_survive_and_undo_removes_the_class_from_the_screen(block_service, page):
    open_uploads(page, make_upload("a.png"))
    page.get_by_label("Draw boxes").check()
    drag_box(page, [100, 40], [140, 60])
    drag_box(page, [10, 10], [14, 14])
    open_uploads(page, make_upload("b.png", 1), summary="Searched 2 images")
    expect(page.locator("#examples li")).to_have_count(2)
    page.locator("#examples").get_by_role("button").last.click()
    page.get_by_label("Class name").fill("bin")
    get_button(page, "Teach from 1 example").dblclick()
    expect(page.locator("#counts")).to_contain_text("bin")
    expect(page.locator("#toast")).to_contain_text("Taught 'bin' from 1")
    get_button(page.locator("#toast"), "Undo").click()
    expect(page.locator("#counts")).to_contain_text("unknown")
    expect(page.locator("#try-page")).to_be_focused()


def test_failures_are_named_and_stop_no_other_image(page):
    page.route("**/preview?*", lambda route: route.abort())
    broken = {"name": "broken.png", "mimeType": "", "buffer": b"text"}
    uploads = make_upload("a.png"), broken, make_upload("b.png", 1)
    open_uploads(page, *uploads, summary="Searched 2 images; 1 failed")
    expect(page.locator("#failures li")).to_have_text(re.compile("^broken.png: the file is not"))
    expect(page.locator("#warnings")).to_contain_text("No preview: The server cannot be reached.")
    expect(page.locator("#viewer polygon")).to_have_count(2)
    expect(page.locator("#files")).to_have_value("")  # the same file can be chosen again

    routes = hold_requests(page, "**/detect?*")
    page.locator("#files").set_input_files(make_upload("c.png"))
    route = wait_for_route(page, routes)
    expect(page.locator("#viewer polygon")).to_have_count(0)
    route.abort()
    expect(page.locator("#failures")).to_have_text("c.png: The server cannot be reached.")


def test_vocabulary_page_shows_no_stale_state(block_service, page):
    [silo, pond] = add_classes(block_service, "silo", "pond")
    add_classes(block_service, "barn", parent_id=silo)
    page.route(f"**/vocabulary/{pond}?*", lambda route: route.abort())
    page.get_by_role("link", name="Vocabulary").click()
    expect(page.get_by_role("article", name="pond")).to_contain_text("cannot be reached")
    expect(page.locator("#connection")).to_contain_text("Version")
    get_button(page.get_by_role("article", name="silo"), "Rename").click()
    page.keyboard.insert_text("bin")
    page.keyboard.press("Enter")
    expect(page.get_by_role("article", name="barn")).to_contain_text(" bin")

    page.route("**/vocabulary/mode?*", lambda route: route.abort())
    page.locator("#mode").focus()
    page.locator("#mode").select_option("frozen")
    expect(page.locator("#toast")).to_have_text("The server cannot be reached.")
    expect(page.locator("#mode")).to_have_value("automatic")

    get_button(page, re.compile("^Roll back")).first.click()
    expect(page.get_by_role("dialog")).to_contain_text("lose the members")
    stats = block_service.get("/stats") | {"store_id": "other", "vocabulary_version": 1}
    changes = block_service.get("/vocabulary/changes?before=2")
    page.route("**/vocabulary/changes?*", lambda route: route.fulfill(json=changes))
    page.route("**/stats?*", lambda route: route.fulfill(json=stats))
    expect(page.locator("#history li")).to_have_count(1)


def test_viewer_shows_the_score_of_the_tapped_polygon_and_zooms_on_a_pinch(page):
    pixels = draw_polygons(make_image(blocks=[]), [make_rectangle(128, 128, 200, 50, 45)])
    content = encode_image(draw_polygons(pixels, [make_rectangle(128, 128, 40, 12, 45)], GREEN))
    open_uploads(page, {"name": "a.png", "mimeType": "", "buffer": content})
    expect(page.locator("#viewer text")).to_have_text(["airplane 0.90", "ship 0.90"])
    expect(page.get_by_role("slider", name="Lowest score")).to_be_visible()
    points = convert_to_screen(page, [[128, 128], [170, 86], [70, 70]])
    for point, expected in zip(points, [["ship 0.90"], ["airplane 0.90"], []], strict=True):
        page.touchscreen.tap(*point)
        expect(page.locator("#viewer .selected text")).to_have_text(expected)

    session = page.context.new_cdp_session(page)
    for event, offsets in (("touchStart", [-50, 50]), ("touchMove", [-100, 100]), ("touchEnd", [])):
        touches = [{"x": 400 + offset, "y": 300} for offset in offsets]
        session.send("Input.dispatchTouchEvent", {"type": event, "touchPoints": touches})
    zoomed = convert_to_screen(page, [[128, 128], [170, 86]])
    scale = (zoomed[1][0] - zoomed[0][0]) / (points[1][0] - points[0][0])
    assert scale == pytest.approx(2, abs=0.05)


def test_monitor_shows_the_workers_error_and_progress(block_service, page):
    status = WorkerStatus(error="CLIP is missing", reembedding=Progress(64, 200))
    write_worker_status(block_service.pipeline.store, status)
    wait_until(lambda: block_service.get("/stats/timeline"), 60, "a sample")
    sample = block_service.get("/stats/timeline")[-1] | {"tiles_a_second": 3, "slices_a_second": 6}
    page.route("**/stats/timeline?*", lambda route: route.fulfill(json=[sample]))
    page.get_by_role("link", name="Monitor").click()
    expect(page.locator(".chart figcaption").first).to_contain_text("images 3 slices 6")
    for text in ("Unhealthy: CLIP is missing", "64 of 200 sightings", "0 in 0 collections"):
        expect(page.locator("#facts")).to_contain_text(text)


def test_api_key_is_prompted_for_and_can_be_changed(browser, files, tmp_path):
    with (
        serve_blocks(files, data_dir=tmp_path, api_key="sesame", read_keys=["reader"]) as service,
        open_dashboard(browser, service) as (page, _),
    ):
        for key, response in (
            ("wrong", "That is not the key."),
            ("reader", "Version 1, automatic"),
        ):
            page.get_by_role("textbox", name="API key").fill(key)
            page.keyboard.press("Enter")
            expect(page.get_by_text(response)).to_be_visible()
        get_button(page, "Change key").click()
        page.get_by_role("textbox", name="API key").fill("sesame")
        page.keyboard.press("Enter")
        expect(page.get_by_role("dialog")).to_have_count(0)
        page.get_by_role("link", name="Vocabulary").click()
        page.locator("#mode").select_option("frozen")
        expect(page.locator("#connection")).to_have_text("Version 1, frozen")
        page.route("**/stats?*", lambda route: route.abort())
        expect(page.locator("#stale")).to_have_text(re.compile("No fresh data since .* reached"))
