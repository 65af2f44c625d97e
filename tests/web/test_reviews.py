import io
import re
import threading

import openpyxl
from playwright.sync_api import expect

from tests.support.chat import make_action_reply, make_answer_reply, make_read_call

CLAUSE = "The storage contract with Saltmarsh Foods has a change of control clause"


def classify_by_clause(request):
    prompt = request["messages"][1]["content"]
    return {"verdict": "relevant", "quote": CLAUSE} if CLAUSE in prompt else {"verdict": "skip"}


def answer_date_question(request):
    prompt = request["messages"][-1]["content"]
    if len(request["messages"]) == 2:
        return make_action_reply(make_read_call(re.findall(r"/examples/agreements/[\w-]+\.pdf", prompt)[0]))
    match = re.search(r"is made on (\d+ \w+ 2025)", prompt)
    return make_answer_reply(match[1], match[0])


def test_scan_verdicts_open_at_their_quotes(page, visit, service):
    service.model = classify_by_clause
    visit("/reviews?in=/examples")
    page.get_by_role("button", name="New scan").click()
    page.keyboard.type("has a change of control clause")
    page.get_by_label("Thoroughness").select_option("all")
    page.get_by_role("button", name="Start").click()
    rows = page.get_by_role("table", name="Verdicts").locator("tbody tr")
    expect(rows).to_have_count(7)
    rows.filter(has_text="Relevant").get_by_role("link", name=CLAUSE).click()
    expect(page.locator(".panel mark")).to_have_text(CLAUSE)
    with page.expect_download() as download:
        page.get_by_role("button", name="CSV").click()
    assert "/examples/diligence/disclosure-letter.docx,relevant" in download.value.path().read_text()
    with page.expect_download() as download:
        page.get_by_role("button", name="Excel").click()
    sheet = openpyxl.load_workbook(io.BytesIO(download.value.path().read_bytes())).active
    assert download.value.suggested_filename.endswith(".xlsx") and (sheet["D2"].value, sheet.max_row) == (CLAUSE, 8)

    page.get_by_role("button", name="Tag relevant documents").click()
    page.get_by_role("dialog").get_by_label("Tag", exact=True).fill("responsive")
    page.keyboard.press("Enter")
    expect(page.locator(".panel .tag")).to_have_text("responsive")
    page.get_by_role("button", name="Remove the tag responsive").click()
    expect(page.locator(".panel .tag")).to_have_count(0)


def test_review_grid_has_one_row_per_document(page, visit, service):
    service.model = answer_date_question
    visit("/reviews?in=/examples/agreements")
    page.get_by_role("button", name="New review grid").click()
    page.keyboard.type("When was it made?\n")
    grid = page.get_by_role("table", name="Answers")
    expect(grid.get_by_role("columnheader")).to_have_text(["Document", "When was it made?"])
    expect(grid.locator("tbody td + td")).to_contain_text(["22 April 2025", "3 March 2025", "3 March 2025"])
    page.get_by_label("Breadcrumbs").get_by_role("link", name="Reviews").click()
    expect(page.get_by_role("table", name="Reviews")).to_contain_text("Done")


def test_scan_can_be_cancelled_while_model_request_is_pending(page, visit, service):
    release = threading.Event()
    service.model = lambda request: release.wait(60) and {"verdict": "skip"}
    visit("/reviews?in=/examples")
    page.get_by_role("button", name="New scan").click()
    page.keyboard.type("is slow to judge")
    page.get_by_role("button", name="Start").click()
    try:
        page.locator("main").get_by_role("button", name="Cancel").click()
        expect(page.get_by_role("heading", name="Cancelled")).to_be_visible()
    finally:
        release.set()
