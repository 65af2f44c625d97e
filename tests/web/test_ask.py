import threading

from playwright.sync_api import expect

from tests.support.chat import make_action_reply, make_answer_reply, make_read_call, make_tool_call

SUB_QUESTIONS = {
    "Which law governs?": ("/examples/agreements/share-purchase-agreement.pdf", "the laws of the State of Delaware."),
    "What is the price?": ("/examples/agreements/amendment-1.pdf", "The purchase price is reduced to $17,650,000."),
}


def make_delegating_responder(may_answer):
    """Return a responder that delegates two questions to sub-agents, then waits for `may_answer`."""

    def respond(request):
        messages = request["messages"]
        question = messages[-1]["content"].rpartition("Question: ")[2]
        is_first_turn = len(messages) == 2
        if question in SUB_QUESTIONS:
            return (
                make_action_reply(make_read_call(SUB_QUESTIONS[question][0]))
                if is_first_turn
                else make_answer_reply("As quoted.", SUB_QUESTIONS[question][1])
            )
        if is_first_turn:
            return make_action_reply(
                *(make_tool_call("explore", question=sub_question) for sub_question in SUB_QUESTIONS),
                reason="Two things to find.",
            )
        may_answer.wait(60)
        return make_answer_reply("$17,650,000, under Delaware law.", *(quote for _, quote in SUB_QUESTIONS.values()))

    return respond


def test_steps_stream_before_answer_and_citation_opens_at_quote(page, visit, service):
    service.model = make_delegating_responder(may_answer := threading.Event())
    visit("/ask")
    expect(page.get_by_role("textbox", name="Question")).to_be_focused()
    page.keyboard.type("On what terms is it sold?\n")
    delegation_step = page.get_by_role("listitem").filter(has_text="Two things to find.")
    expect(
        delegation_step.get_by_role("list", name="explorer-2").get_by_role("link", name="amendment-1.pdf")
    ).to_be_visible()
    expect(page.get_by_role("region", name="Answer")).to_have_count(0)

    may_answer.set()
    expect(page.get_by_role("region", name="Answer")).to_contain_text("$17,650,000, under Delaware law.")
    page.get_by_role("list", name="Citations").get_by_role("link").first.click()
    for _ in ("as followed", "as a bookmark"):
        mark = page.locator(".panel [data-page='2'] mark")
        expect(mark).to_have_text("the laws of the State of Delaware.")
        expect(mark).to_be_in_viewport()
        expect(page.get_by_role("region", name="Answer")).to_contain_text("Answered")
        page.reload()

    prompts = []
    service.model = lambda request: prompts.append(str(request)) or {"not_found": "No fee is stated."}
    expect(page.get_by_role("region", name="Answer")).to_be_visible()
    page.get_by_role("textbox", name="Question").fill("And the fee?")
    page.get_by_role("button", name="Ask").click()
    expect(page.get_by_role("region", name="Answer").nth(1)).to_contain_text("No fee is stated.")
    assert "On what terms is it sold?" in prompts[0]


def test_stopped_question_stays_in_input(page, visit, service):
    stopped = threading.Event()
    service.model = lambda _: stopped.wait(60) and {"not_found": "Too late."}
    visit("/ask?q=Who pays?")
    page.get_by_role("button", name="Ask").click()
    expect(page.get_by_role("list", name="Steps")).to_contain_text("search")
    page.get_by_role("button", name="Stop").click()
    expect(page.get_by_text("Stopped.")).to_be_visible()
    stopped.set()
    expect(page.get_by_role("textbox", name="Question")).to_have_value("Who pays?")


def test_follow_up_with_empty_folder_box_searches_all_files(page, visit, service):
    requests = []
    service.model = lambda request: requests.append(str(request)) or {"not_found": "Nothing."}
    visit("/ask?q=Where is the word quince?&in=/examples")
    page.get_by_role("button", name="Ask").click()
    expect(page.get_by_role("region", name="Answer")).to_be_visible()
    assert "awkward name" not in "".join(requests)

    page.get_by_label("In folder").fill("")
    page.get_by_role("textbox", name="Question").fill("Does any file hold quince?")
    page.get_by_role("button", name="Ask").click()
    expect(page.get_by_role("region", name="Answer")).to_have_count(2)
    assert "awkward name" in "".join(requests)
    page.reload()
    expect(page.get_by_role("region", name="Answer")).to_have_count(2)
    expect(page.get_by_label("In folder")).to_have_value("")
