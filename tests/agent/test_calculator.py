from contextlib import suppress
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from corpuscle.agent.calculator import evaluate_expression
from corpuscle.schemas.errors import BadRequestError


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("0.1 + 0.2", "0.3"),
        ("$1,200,000 × -2", "-2400000"),
        ("round(2.665, 2)", "2.67"),
        ("max(100,200)", "200"),
        ("1.1^2", "1.21"),
        ("days('2024-02-01', '2024-03-01')", "29"),
    ],
)
def test_arithmetic_is_decimal(expression, expected):
    assert evaluate_expression(expression)[0] == Decimal(expected)


@pytest.mark.parametrize(
    "expression", ["1/0", "9**9**9", "open('a')", "(1).real", "1,5", "max(1,200, 3)", "5%", "True", "", "1+" * 600]
)
def test_invalid_expression_is_rejected(expression):
    with pytest.raises(BadRequestError):
        evaluate_expression(expression)


@given(st.lists(st.sampled_from([*"019.,+-*/()e'_x", "round(", "min(", "days(", "**"]), max_size=12).map("".join))
def test_arbitrary_expression_raises_only_bad_request_error(expression):
    with suppress(BadRequestError):
        assert evaluate_expression(expression)[0].is_finite()
