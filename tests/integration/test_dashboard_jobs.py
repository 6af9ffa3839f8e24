"""The Jobs page in Chromium, on the block detector."""

import pytest
from playwright.sync_api import expect

from tests.support.browser import (
    MARKUP_INJECTION,
    get_button,
    list_accessibility_violations,
    open_dashboard,
    refresh_page,
    serve_blocks,
)
from tests.support.catalog import MAY, make_scene
from tests.support.doubles import encode_image
from tests.support.jobs import PausingRuntime
from tests.support.rasters import cut_tiles


def make_upload(name, content=None):
    content = content or encode_image(make_scene([(10, 10)]))
    return {"name": name, "mimeType": "", "buffer": content}


@pytest.fixture
def page(browser, shared_service):
    with open_dashboard(browser, shared_service, "/#jobs") as (page, errors):
        yield page
        assert [error for error in errors if "Failed to load resource" not in error] == []


def test_directory_of_tiles_becomes_one_job_and_opens_on_the_map(page, shared_service, tmp_path):
    (directory := tmp_path / "harbour").mkdir()
    for name, content in cut_tiles(make_scene([(118, 40)]), 128).items():
        (directory / name).write_bytes(content)
    (directory / "notes.txt").write_text("not an image")
    page.locator("#job-directory").set_input_files(directory)
    expect(page.locator("#skipped-files")).to_contain_text("harbour/notes.txt")
    page.get_by_label("Date taken").fill(MAY)
    page.get_by_label("Adjacent tiles").check()
    get_button(page, "Start").dblclick()
    job = page.locator("#jobs > li", has_text="and 3 more tiles")
    expect(job).to_contain_text("1 detection: airplane 1")
    [options] = [j["options"] for j in shared_service.get("/jobs") if len(j["filenames"]) == 4]
    assert (options["collection"], options["learn"]) == ("harbour", False)
    assert list_accessibility_violations(page) == []
    job.get_by_role("link", name="Open on the map").click()
    expect(page.locator("#map-status")).to_have_text("1 detection in view, of 1")
    expect(page.locator("#map-date")).to_have_value(MAY)
    expect(page.locator("#map-imagery")).to_contain_text("KiB of imagery")


def test_failed_upload_is_named_and_stops_no_other(page):
    page.locator("#job-files").set_input_files([make_upload("a-bad.png", b"text")])
    # A second choice adds to the first, and one file can be removed alone.
    page.locator("#job-files").set_input_files(
        [make_upload(f"{MARKUP_INJECTION}.png"), make_upload("extra.png")]
    )
    get_button(page, "Remove extra.png").click()
    expect(page.locator("#staged-summary")).to_contain_text("2 files")
    page.route("**/jobs?collection=*", lambda route: route.abort(), times=1)
    get_button(page, "Start").click()
    failures = page.locator("#uploads > li")
    expect(failures.first).to_contain_text("a-bad.png")
    expect(failures.first).to_contain_text("the server cannot be reached")
    expect(page.locator("#jobs")).to_contain_text("onerror")
    get_button(failures, "Retry").click()
    expect(failures).to_contain_text("is not a JPEG")
    get_button(failures, "Change options").click()
    expect(page.locator("#staged-files")).to_contain_text("a-bad.png")
    assert (page.title(), page.locator("img[src=x]").count()) == ("hsgdet", 0)


def test_cancelled_uploads_create_no_job(page, shared_service):
    job_count, held_routes = len(shared_service.get("/jobs")), []
    page.route("**/jobs?collection=*", lambda route: held_routes.append(route))
    page.evaluate("""() => {
        const dataTransfer = new DataTransfer();
        for (const name of ["a.png", "b.png"]) dataTransfer.items.add(new File(["x"], name));
        const event = new DragEvent("drop", { dataTransfer, bubbles: true });
        document.getElementById("job-drop").dispatchEvent(event);
    }""")
    with page.expect_request("**/jobs?collection=*"):
        get_button(page, "Start").click()
    with page.expect_event("requestfailed"):
        get_button(page, "Cancel all uploads").click()
    expect(page.locator("#uploads > li")).to_have_count(0)
    expect(page.locator("#jobs-page")).to_be_focused()
    assert (len(held_routes), len(shared_service.get("/jobs"))) == (1, job_count)


def test_double_click_cancels_a_job_and_does_not_remove_it(browser, files, tmp_path):
    runtime = PausingRuntime(files, batch_count=0)
    with (
        serve_blocks(files, runtime, data_dir=tmp_path) as service,
        open_dashboard(browser, service, "/#jobs") as (page, errors),
    ):
        try:
            service.client.post("/jobs", content=encode_image(make_scene([]))).raise_for_status()
            refresh_page(page)
            get_button(page, "Cancel").dblclick(delay=100)
            expect(page.locator("#jobs .badge")).to_have_text("cancelled")
        finally:
            runtime.resumed.set()
        expect(page.get_by_role("dialog")).to_have_count(0)
        expect(get_button(page, "Remove")).to_be_focused()
        page.keyboard.press("Enter")
        get_button(page.get_by_role("dialog"), "Remove").click()
        expect(page.locator("#no-jobs")).to_be_visible()
        assert (service.get("/jobs"), errors) == ([], [])
