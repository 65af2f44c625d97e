import pytest

from corpuscle.review.batch.answer_types import AnswerType, is_expected_answer


@pytest.mark.parametrize(
    ("kind", "reply", "answer", "value"),
    [
        ("number", '{"value": 17650000.0, "unit": "USD"}', "It is $17.65 million.", ("17650000", "USD")),
        ("number", '{"value": 18400000, "unit": "USD"}', "It is $17.65 million.", None),
        ("Date", '{"value": "2025-05-30"}', "On 30 May 2025.", ("2025-05-30", None)),
        ("date", '{"value": "2025-02-30"}', "On 30 May 2025.", None),
        ("Yes / No", '{"value": "no"}', "It does not.", ("no", None)),
        ("yes/no", '{"value": "perhaps"}', "It does not.", None),
        ("date", '{"value": "2025-05-01"}', "On 30 May 2025.", None),
        ("date", '{"value": "2025-05-01"}', "In May 2025.", None),
        ("date", '{"value": "2025-05-01"}', "The first day of May 2025.", ("2025-05-01", None)),
        ("date", '{"value": "2025-05-01"}', "01/05/25", ("2025-05-01", None)),
        ("number", '{"value": "NaN"}', "It is 45.", None),
        ("date", '{"value": "2025-06-30"}', "On 30 May 2025.", None),
        ("number", '{"value": 5}', "It is -5.", None),
        ("number", '{"value": -5}', "It is -5.", ("-5", None)),
        ("number", "cut sho", "5", None),
    ],
)
def test_parse_value_rejects_wrong_type_and_unsupported_numbers(kind, reply, answer, value):
    assert AnswerType.from_cells(kind, "").parse_value(reply, answer) == value


@pytest.mark.parametrize(
    ("expected", "answer", "value", "kind", "is_correct"),
    [
        ("$17.65 million", "17,650,000 dollars", None, "text", True),
        ("60 days", "Within 90 days.", None, "text", False),
        ("Delaware", "The laws of the State of Delaware.", None, "text", True),
        ("no", "Nobody knows.", None, "text", False),
        ("1,200", "", "1200", "number", True),
        ("(1,200)", "", "1200", "number", False),
        ("30 May 2025", "", "2025-05-30", "date", True),
        ("2025-01-02", "", "2025-02-01", "date", False),
        ("45730", "", "2025-03-14", "date", True),
        ("TRUE", "", "yes", "yes/no", True),
        ("Y", "", "yes", "yes/no", True),
        ("Lease", "", "loan", "choice", False),
    ],
)
def test_is_expected_answer_compares_by_type(expected, answer, value, kind, is_correct):
    assert is_expected_answer(expected, answer, value, kind) is is_correct
