"""The inputs reproduce layout errors that LiteParse makes on real filings but not on simple generated pages."""

from itertools import combinations

from hypothesis import given
from hypothesis import strategies as st
from liteparse.types import AnnotationRect, LayoutBlock, LayoutCell, ParsedPage, TextItem

from corpuscle.parsing.formats.pdf.text_layer import render_page
from corpuscle.parsing.reading_order import TextBox, order_top_down

SENTENCE = "Net revenue grew in the year, primarily driven by pricing and by one more week of sales."


def render_blocks(lines, blocks):
    items = [TextItem(text, x, y, 4.5 * len(text), 9) for text, x, y in lines]
    return render_page(ParsedPage(1, 600, 800, "", text_items=items, blocks=blocks), str)[0]


def render_as_paragraphs(*lines):
    blocks = [LayoutBlock("paragraph", line[0], text_item_indices=[n]) for n, line in enumerate(lines)]
    return render_blocks(lines, blocks).split("\n\n")


def render_as_table(lines, rows):
    cells = [[LayoutCell(cell, AnnotationRect(0, 100 + 30 * n, 600, 30)) for cell in row] for n, row in enumerate(rows)]
    return render_blocks(lines, [LayoutBlock("table", rows=cells, bbox=AnnotationRect(0, 0, 600, 800))])


def test_centered_lines_are_ordered_between_full_width_lines():
    paragraphs = render_as_paragraphs(
        (SENTENCE, 20, 120), (SENTENCE.upper(), 20, 160), ("FORM 10-K", 200, 100), ("Or", 210, 140)
    )
    assert paragraphs == ["FORM 10-K", SENTENCE, "Or", SENTENCE.upper()]


def test_column_order_is_preserved_when_heading_is_listed_last():
    lines = ("Left one", 20, 100), ("Left two", 20, 140), ("Right one", 320, 100), ("Right two", 320, 140)
    assert render_as_paragraphs(*lines, ("Head", 20, 60)) == ["Head", *(text for text, _, _ in lines)]


def test_paragraph_is_separated_from_table_and_wrapped_cells_are_preserved():
    rows = [["Party", "Duty"], ["Landlord and its successors", "Repairs the roof"]]
    lines = [("Party", 20, 100), ("Duty", 200, 100), ("Landlord and its", 20, 130), ("successors", 20, 142)]
    lines += [("Repairs the roof", 200, 130), (SENTENCE, 20, 170)]
    ending = f"| Landlord and its successors | Repairs the roof |\n\n{SENTENCE}"
    assert render_as_table(lines, [*rows, [SENTENCE[:30], SENTENCE[30:]]]).endswith(ending)
    assert render_as_table(lines, rows).endswith(ending)  # a line that LiteParse dropped


def test_sentence_within_one_cell_stays_in_table():
    lines = [("Unit", 20, 100), ("Remark", 100, 100), ("Dairy", 20, 132), (SENTENCE, 100, 132)]
    assert render_as_table(lines, [["Unit", "Remark"], ["Dairy", SENTENCE]]).endswith(f"| Dairy | {SENTENCE} |")


@given(st.lists(st.tuples(*[st.integers(0, 5)] * 4), max_size=8))
def test_each_block_is_yielded_once_and_after_blocks_above_it(rectangles):
    blocks = [TextBox(str(n), x, y, x + width, y + height) for n, (x, y, width, height) in enumerate(rectangles)]
    order = list(order_top_down(blocks))
    assert sorted(order) == blocks
    for first, later in combinations(order, 2):
        assert not (later.left <= first.left < first.right <= later.right and later.bottom < first.top)
