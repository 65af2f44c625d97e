"""Decimal arithmetic for the `calculate` tool, because models compute unreliably."""

import ast
import decimal
import operator
import re
from collections.abc import Callable
from datetime import date
from decimal import Decimal

from corpuscle.schemas.errors import BadRequestError

MAX_EXPRESSION_CHARS = 1000
SYNTAX_HELP = "+ - * / ** ( ), abs, min, max, round(x, places), days('2025-01-31', '2025-03-01')"
_DECIMAL_CONTEXT = decimal.Context(prec=28, Emax=99, Emin=-99, rounding=decimal.ROUND_HALF_UP)
_OPERATORS: dict[type, Callable[..., Decimal]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_FUNCTIONS: dict[str, Callable[..., Decimal]] = {"abs": abs, "min": min, "max": max}
_GROUPED_DIGITS = re.compile(r"(?<![\d.])\d{1,3}(?:,\d{3})+(?!\d)")


def evaluate_expression(expression: str) -> tuple[Decimal, list[Decimal]]:
    """Return the value of `expression` and its operands. The operands of a date are its day and its year."""
    if len(expression) > MAX_EXPRESSION_CHARS:
        raise BadRequestError(f"an expression has at most {MAX_EXPRESSION_CHARS:,} characters")
    if "," in _GROUPED_DIGITS.sub("", expression) and _GROUPED_DIGITS.search(expression):
        raise BadRequestError("commas separate arguments here; write numbers without them")
    if re.search(r"(?:min|max|round)\s*\(", expression) is None:
        expression = _GROUPED_DIGITS.sub(lambda number: number[0].replace(",", ""), expression)
    source = re.sub("[$€£¥]", "", expression).replace("×", "*").replace("−", "-").replace("^", "**").strip()
    operands: list[Decimal] = []

    def evaluate_node(node: ast.expr) -> Decimal:
        match node:
            case ast.Constant(int() | float()):
                operands.append(Decimal(ast.get_source_segment(source, node) or ""))
                return operands[-1]
            case ast.BinOp(left, op, right):
                return _OPERATORS[type(op)](evaluate_node(left), evaluate_node(right))
            case ast.UnaryOp(sign, operand):
                return _OPERATORS[type(sign)](evaluate_node(operand))
            case ast.Call(ast.Name("days"), [ast.Constant(str(start_text)), ast.Constant(str(end_text))], []):
                start = date.fromisoformat(start_text)
                end = date.fromisoformat(end_text)
                operands.extend(map(Decimal, (start.day, start.year, end.day, end.year)))
                return Decimal((end - start).days)
            case ast.Call(ast.Name("round"), [number], []):
                return round(evaluate_node(number), 0)
            case ast.Call(ast.Name("round"), [number, ast.Constant(int(decimal_places))], []):
                return round(evaluate_node(number), decimal_places)
            case ast.Call(ast.Name(name), arguments, []):
                return _FUNCTIONS[name](*map(evaluate_node, arguments))
        raise ValueError

    try:
        with decimal.localcontext(_DECIMAL_CONTEXT):
            if (result := evaluate_node(ast.parse(source, mode="eval").body).normalize()).is_finite():
                return result, operands
            raise ArithmeticError
    except ArithmeticError as error:
        raise BadRequestError("that has no result: it divides by zero, or is too large") from error
    except (SyntaxError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise BadRequestError(f"cannot calculate that; use plain numbers with {SYNTAX_HELP}") from error
