from urllib.parse import urlencode

from playwright.sync_api import expect


def test_hit_opens_with_terms_highlighted(page, visit):
    visit("/search")
    search_box = page.get_by_role("searchbox", name="Search")
    expect(search_box).to_be_focused()
    search_box.fill("laws of Delaware")
    search_box.press("Enter")
    first_hit = page.get_by_role("list", name="Results").get_by_role("listitem").first
    expect(first_hit).to_contain_text("share-purchase-agreement.pdf · page 2")
    expect(first_hit.locator("mark").last).to_have_text("Delaware")
    page.keyboard.press("ArrowDown")
    page.keyboard.press("Enter")
    expect(page.locator(".panel mark", has_text="Delaware")).to_be_in_viewport()

    search_box.fill("QUINCE")
    page.get_by_role("link", name="Exact text").click()
    page.get_by_role("link", name="p. 1 An awkward name").click()
    page.reload()
    expect(page.locator(".panel h2")).to_have_text("50% of #1? & more.md")
    expect(page.locator(".panel mark")).to_contain_text("quince")

    visit("/search?q=haulier w/5 claims&mode=terms")
    expect(page.get_by_role("list", name="Results")).to_contain_text("/examples/diligence/disclosure-letter.docx")
    visit("/search?q=(&mode=regex")
    expect(page.get_by_role("alert")).to_be_visible()
    visit("/search?q=xylophone&mode=keyword")
    expect(page.get_by_text("No results")).to_be_visible()


def test_quote_is_highlighted_across_markup_and_in_long_document(page, visit):
    def open_at_quote(path, quote):
        visit(f"/search?{urlencode({'open': path, 'quote': quote})}")
        return page.locator(".panel mark")

    marks = open_at_quote("/examples/finance/financial-summary.pdf", "Revenue | 9,120 | 10,480")
    expect(marks).to_have_text(["Revenue", "9,120", "10,480"])
    marks = open_at_quote("/examples/README.md", "terms\n- [Diligence](diligence/): the seller's")
    expect(marks).to_have_text(["terms", "Diligence", ": the seller's"])
    expect(open_at_quote("/archive/handbook.md", "Code word 200x.")).to_be_in_viewport()
    expect(page.get_by_role("heading", name="Rule 1", exact=True)).to_have_count(0)
    expect(page.get_by_role("heading", name="Rule 300")).to_have_count(0)
    page.locator(".panel .body").evaluate("body => setInterval(() => body.scrollTo(0, 1e9), 50)")
    expect(page.get_by_role("heading", name="Rule 300")).to_have_count(1)
    open_at_quote("/archive/handbook.md", "Leave the doors open")
    expect(page.locator(".panel")).to_contain_text("no longer contains the quote")
