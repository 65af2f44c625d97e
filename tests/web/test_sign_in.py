import re

import httpx
from playwright.sync_api import expect


def test_sign_in_restores_url_and_sign_out_applies_to_all_tabs(page, user):
    page.goto("/#/browse/examples/agreements")
    token = page.get_by_label("Token")
    expect(token).to_be_focused()
    token.fill("not-a-token")
    token.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("not accepted")

    token.fill(f" {user.token} ")
    token.press("Enter")
    expect(page.get_by_role("row", name="amendment-1.pdf")).to_be_focused()
    assert user.token not in page.url
    assert page.evaluate("localStorage.length") == 0

    other_tab = page.context.new_page()
    other_tab.goto("/#/search")
    expect(other_tab.get_by_role("searchbox", name="Search")).to_be_visible()
    other_tab.get_by_role("button", name="Sign out").click()
    expect(page.get_by_label("Token")).to_be_visible()
    assert page.evaluate("sessionStorage.getItem('corpuscle.token')") is None


def test_content_security_policy_allows_only_same_origin_files(service):
    static_prefix = re.search(r'src="(static/\w+)/js/main.js', httpx.get(service.url).text)[1]
    for path in ("/", f"/{static_prefix}/index.html", f"/{static_prefix}/js/main.js"):
        policy = httpx.get(service.url + path).raise_for_status().headers["Content-Security-Policy"]
        assert "default-src 'none'; script-src 'self';" in policy
    assert httpx.post(f"{service.url}/v1/render", json={"path": "/examples/README.md"}).status_code == 401
