from playwright.sync_api import expect


def test_tagging_a_produced_document_lists_its_bates_number(page, visit, service, user, tmp_path):
    path = f"{user.home}/advice.txt"
    user.post("upload", params={"path": path}, content=b"Settle the zebrafish claim this week.").raise_for_status()
    number = service.corpus.produce(tmp_path, prefix="WEB", folder=user.home).first
    visit(f"/browse{user.home}?open={path}")
    page.get_by_role("button", name="Document actions").click()
    page.get_by_role("menuitem", name="Tag").click()
    page.get_by_role("combobox", name="Tag").fill("privileged")
    page.keyboard.press("Enter")
    dialog = page.get_by_role("dialog", name="Already produced")
    expect(dialog.get_by_role("row").filter(has_text=number)).to_contain_text(path)
