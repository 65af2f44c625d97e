"""Which folder a follow-up question searches."""

import pytest

from corpuscle.serve.operations import AskRequest
from tests.support.reviews import RuleModel


@pytest.mark.parametrize(
    ("arguments", "expected_folder", "expected_file_count"),
    [({}, "/docs/north", 1), ({"folder": "/"}, "/", 3), ({"folder": "/docs/south"}, "/docs/south", 2)],
)
def test_follow_up_inherits_folder_unless_specified(view_of, arguments, expected_folder, expected_file_count):
    view = view_of({"north/a.txt": "Soup.", "south/b.txt": "Rent.", "south/c.txt": "Deposit."})
    model = RuleModel(lambda *_: {"not_found": "None."})
    first = view.ask("Rent?", "/docs/north", model=model)
    request = AskRequest(question="And elsewhere?", after=first.id, **arguments)
    for answer in (
        view.ask("And elsewhere?", after=first.id, model=model, **arguments),
        view.ask(request.question, request.folder, after=request.after, model=model),
    ):
        assert (answer.folder, answer.coverage.files) == (expected_folder, expected_file_count)
