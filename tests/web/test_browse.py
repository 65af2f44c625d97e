import re

from playwright.sync_api import expect

from tests.support.files import EXAMPLES, make_pdf, write_tree


def locate_file_names(page):
    return page.get_by_role("table", name="Files").locator("tbody bdi")


def locate_panel(page):
    return page.get_by_role("complementary", name="Document")


def drop_file(page, name, text):
    script = "([name, text]) => { const t = new DataTransfer(); t.items.add(new File([text], name)); return t; }"
    page.locator(".page").dispatch_event("drop", {"dataTransfer": page.evaluate_handle(script, [name, text])})


def test_folder_listing_supports_keyboard_navigation_sorting_and_filtering(page, visit):
    visit("/browse/examples")
    expect(page.get_by_role("treeitem", name="examples").get_by_label("Shared with everyone")).to_be_visible()
    expect(page.get_by_role("row", name="agreements")).to_be_focused()
    page.keyboard.press("Enter")
    sorted_names = ["amendment-1.pdf", "escrow-agreement.pdf", "share-purchase-agreement.pdf"]
    expect(locate_file_names(page)).to_have_text(sorted_names)
    page.keyboard.press("End")
    page.keyboard.press("Enter")
    expect(locate_panel(page)).to_contain_text("Page 2 of 2")

    with page.expect_download() as download:
        locate_panel(page).get_by_role("button", name="Download the original").click()
    assert download.value.path().read_bytes() == (EXAMPLES / "agreements" / sorted_names[2]).read_bytes()
    locate_panel(page).get_by_role("link", name="References").click()
    expect(locate_panel(page).get_by_role("listitem").filter(has_text="Exhibit B")).to_contain_text("Missing")
    locate_panel(page).get_by_role("link", name="financial-summary.pdf").click()
    expect(locate_panel(page).get_by_role("cell", name="11,935")).to_be_visible()
    page.keyboard.press("Escape")
    expect(locate_panel(page)).to_be_hidden()

    page.get_by_role("button", name="Name", exact=True).click()
    expect(locate_file_names(page)).to_have_text(sorted_names[::-1])
    page.get_by_label("Breadcrumbs").get_by_role("link", name="examples").click()
    page.get_by_role("link", name="README.md").click()
    locate_panel(page).get_by_role("link", name="Finance").click()
    expect(locate_file_names(page)).to_have_text(["financial-summary.pdf"])
    page.keyboard.press("Backspace")
    expect(page.get_by_role("row", name="agreements")).to_be_visible()
    page.get_by_label("Filter by name").fill("survey")
    expect(locate_file_names(page)).to_have_text(["site-survey.html"])
    page.reload()
    expect(locate_file_names(page)).to_have_text(["site-survey.html"])
    page.get_by_label("Type").select_option("pdf")
    expect(page.get_by_text("No files match")).to_be_visible()


def test_upload_is_searchable_and_replaces_file_only_after_confirmation(page, visit, user):
    visit(f"/browse{user.home}")
    expect(page.get_by_text("This folder is empty")).to_be_visible()
    with page.expect_file_chooser() as file_chooser:
        page.get_by_role("button", name="Upload").click()
    file_chooser.value.set_files(EXAMPLES / "agreements/escrow-agreement.pdf")
    tray = page.get_by_role("region", name="Uploads")
    expect(tray).to_contain_text("The same file is at /examples/agreements/escrow-agreement.pdf")

    drop_file(page, "memo.txt", "The marmalade is in bay four.")
    expect(locate_file_names(page)).to_have_text(["escrow-agreement.pdf", "memo.txt"])
    drop_file(page, "memo.txt", "The marmalade is in bay nine.")
    expect(tray).to_contain_text("already exists")
    assert "bay four" in user.post("read", {"path": f"{user.home}/memo.txt"}).json()["markdown"]
    tray.get_by_role("button", name="Replace").click()
    expect(tray.get_by_role("status")).to_have_text("3 files uploaded")

    page.keyboard.press("/")
    page.get_by_role("searchbox", name="Search").fill("marmalade")
    page.keyboard.press("Enter")
    expect(page.get_by_role("list", name="Results")).to_contain_text("bay nine")


def test_dropped_directory_is_uploaded_recursively(page, visit, user, tmp_path):
    directory = write_tree(tmp_path / "Q1 #2 (é)", {"a.txt": "Apples.", "deep/er/b.txt": "Beans.", "deep/none.txt": ""})
    visit(f"/browse{user.home}")
    expect(page.get_by_text("This folder is empty")).to_be_visible()
    drag_event = {"x": 700, "y": 500, "data": {"items": [], "files": [str(directory)], "dragOperationsMask": 1}}
    browser = page.context.new_cdp_session(page)
    for event_type in ("dragEnter", "dragOver", "drop"):
        browser.send("Input.dispatchDragEvent", {"type": event_type, **drag_event})
    expect(page.get_by_role("region", name="Uploads").get_by_role("status")).to_have_text("3 files uploaded")
    expect(locate_file_names(page)).to_have_text([directory.name])
    hits = user.post("grep", {"pattern": "Beans"}).json()["items"]
    assert [item["path"] for item in hits] == [f"{user.home}/{directory.name}/deep/er/b.txt"]


def test_long_document_loads_only_pages_near_target(page, visit, user):
    path = f"{user.home}/long.pdf"
    user.post(
        "upload", params={"path": path}, content=make_pdf(*(f"Leaf {n}." for n in range(1, 301)))
    ).raise_for_status()
    visit(f"/browse{user.home}?open={path}")
    page.get_by_label("Go to page").fill("250")
    page.keyboard.press("Enter")
    expect(locate_panel(page).get_by_text("Leaf 250.")).to_be_in_viewport()
    expect(locate_panel(page).get_by_text("Leaf 251.")).to_be_attached()
    numbers = (
        locate_panel(page).locator(".sheet").evaluate_all("(sheets) => sheets.map((sheet) => +sheet.dataset.sheet)")
    )
    assert len(numbers) < 100 and numbers == list(range(numbers[0], numbers[-1] + 1))


def test_reload_uses_cached_assets_and_requests_each_listing_once(page, visit):
    visit("/browse/examples")
    expect(page.get_by_role("row", name="agreements")).to_be_visible()
    api_requests = []
    page.on("request", lambda request: "/v1/" in request.url and api_requests.append((request.url, request.post_data)))
    page.reload()
    expect(page.get_by_role("treeitem", name="agreements")).to_be_visible()
    count_downloads_script = (
        "performance.getEntriesByType('resource').filter((e) => e.transferSize && /js$|css$/.test(e.name)).length"
    )
    assert page.evaluate(count_downloads_script) == 0 and len(api_requests) == len(set(api_requests)) <= 8


def test_folder_can_be_created_renamed_shared_filled_and_deleted(page, visit, user, new_user):
    other_user = new_user()
    visit(f"/browse{user.home}")
    page.get_by_role("button", name="New", exact=True).click()
    page.get_by_role("menuitem", name="Folder").click()
    page.keyboard.type("drafts\n")
    expect(page.get_by_role("row", name="drafts")).to_be_focused()
    page.keyboard.press("F2")
    expect(page.get_by_role("dialog").get_by_label("Name")).to_be_focused()
    page.keyboard.type("final\n")
    expect(locate_file_names(page)).to_have_text(["final"])

    row = page.get_by_role("row", name="final")
    row.click(button="right")
    page.get_by_role("menuitem", name="Share").click()
    assert other_user.post("ls", {"path": f"{user.home}/final"}).status_code == 404
    page.get_by_label("Person or group").select_option(other_user.name)
    page.get_by_role("dialog").get_by_role("button", name="Share", exact=True).click()
    expect(page.get_by_role("list", name="Shared with")).to_contain_text(other_user.name)
    page.keyboard.press("Escape")
    expect(row.get_by_label(f"Shared with {other_user.name}")).to_be_visible()
    assert other_user.post("ls", {"path": f"{user.home}/final"}).status_code == 200

    user.post("write", {"path": f"{user.home}/plan.md", "text": "A plan."}).raise_for_status()
    page.reload()
    page.get_by_role("row", name="plan.md").drag_to(row)
    page.get_by_role("dialog").get_by_role("button", name="Move").click()
    expect(locate_file_names(page)).to_have_text(["final"])
    assert other_user.post("read", {"path": f"{user.home}/final/plan.md"}).status_code == 200

    row.press("Delete")
    page.get_by_role("dialog").get_by_role("button", name="Delete").click()
    expect(page.get_by_text("This folder is empty")).to_be_visible()


def test_note_starts_from_template_and_stale_edit_preserves_input(page, visit, user):
    user.post("mkdir", {"path": f"{user.home}/calls", "template": "# Call\n"}).raise_for_status()
    visit(f"/browse{user.home}/calls")
    page.get_by_role("button", name="Write a note").click()
    text = page.get_by_role("textbox", name="Text")
    expect(text).to_have_value("# Call\n")
    page.keyboard.type("monday")
    text.fill("# Call\n\nSee [the minutes](minutes.md).")
    text.press("Control+Enter")
    expect(page.locator("#toasts")).to_contain_text("Broken links")
    expect(locate_panel(page).get_by_role("heading", name="Call", exact=True)).to_be_visible()

    locate_panel(page).get_by_role("button", name="Edit").click()
    text.fill("Mine")
    path = f"{user.home}/calls/monday.md"
    user.post("edit", {"path": path, "old": "See", "new": "Read"}).raise_for_status()
    text.press("Control+Enter")
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("version")
    expect(text).to_have_value("Mine")
    assert "Read [the minutes]" in user.post("read", {"path": path}).json()["markdown"]

    page.keyboard.press("Escape")
    page.get_by_role("button", name="Discard").click()
    locate_panel(page).get_by_role("link", name="Details").click()
    locate_panel(page).get_by_role("link", name="Version 1").click()
    expect(locate_panel(page)).to_contain_text("See the minutes")


def test_markup_in_document_and_name_is_escaped(page, visit, user):
    name = "<img src=x onerror=alert(1)>.md"
    markup = "<script>alert(2)</script> <img src=x onerror=alert(3)>"
    text = f"# {markup}\n\nzebra {markup} [link](javascript:alert(4)) ![chart](/static/icon.svg)"
    user.post("upload", params={"path": f"{user.home}/{name}"}, content=text).raise_for_status()
    visit(f"/browse{user.home}")
    page.get_by_role("link", name=name).click()
    expect(locate_panel(page)).to_contain_text(f"zebra {markup} [link](javascript:alert(4)) chart")
    expect(page.locator("main, .panel").locator("img, script, a[href^=javascript]")).to_have_count(0)
    visit("/search?q=zebra")
    expect(page.get_by_role("list", name="Results")).to_contain_text(f"zebra {markup}")
    expect(page.locator("main").locator("img, script")).to_have_count(0)


def test_errors_are_displayed_and_can_be_retried(page, visit, new_user):
    visit(f"/browse{new_user().home}")
    expect(page.get_by_role("alert")).to_contain_text("Not found")
    page.route("**/v1/last_refresh", lambda route: route.abort(), times=1)
    page.get_by_role("link", name="Refresh").click()
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    page.get_by_role("button", name="Try again").click()
    page.get_by_role("link", name=re.compile("^Corrupt")).click()
    page.get_by_role("table", name="Exceptions").get_by_role("link", name="broken.pdf").click()
    expect(locate_panel(page)).to_contain_text("Not readable: corrupt")
