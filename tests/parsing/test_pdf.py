import json
import shutil
from datetime import UTC, datetime

import pypdfium2
import pytest
from reportlab.lib.utils import ImageReader

from corpuscle import Corpus
from corpuscle.ingest.stored_contents import check_parsers
from corpuscle.parsing.context import ParseContext
from corpuscle.parsing.formats.pdf import docling_layout
from corpuscle.parsing.reading_order import TextBox, render_in_reading_order
from corpuscle.parsing.registry import parse_file
from corpuscle.schemas.errors import UnavailableError
from corpuscle.schemas.settings import Settings
from tests.support.corpora import read_file_table, read_texts
from tests.support.files import (
    draw_pdf,
    extract_text,
    make_pdf,
    make_scanned_image,
    parse_recursively,
    save_to_bytes,
    write_tree,
)
from tests.support.inline import run_ingest

LINES = ("The tenant shall pay the rent monthly", "and keep the premises in good repair.")
SENTENCE = " ".join(LINES)
NUMERIC_ROWS = [("Net sales", "32,765", "31,657"), ("Cost of sales", "(16,682)", "16,055"), ("Other", "14", "11")]


def draw_prose(canvas):
    canvas.drawString(72, 760, "The first page has a text layer.")


def draw_scan(canvas):
    canvas.drawImage(ImageReader(make_scanned_image(*LINES)), 40, 400, 500, 156)


def draw_numeric_rows(canvas):
    canvas.setFont("Helvetica", 7)
    for row, (label, *numbers) in enumerate(NUMERIC_ROWS):
        canvas.drawString(57, 700 - 8 * row, label)
        for column, number in enumerate(numbers):
            canvas.drawString(350 + 45 * column, 700 - 8 * row, "$" if row == 0 else "")
            canvas.drawRightString(392 + 45 * column, 700 - 8 * row, number)


def test_blank_page_retains_its_number_and_page_count_is_unlimited():
    pages = parse_file(make_pdf("", *(f"This is sheet {n} of AT&T user_id." for n in range(2, 1003))), "a.PDF").pages
    assert (pages[0], pages[1001].strip("# ")) == ("", "This is sheet 1002 of AT&T user_id.")


def test_unreadable_page_is_reported_and_others_are_parsed():
    data = make_pdf("first words", "second words", "third words").replace(b"3 0 R 4 0 R 5 0 R", b"3 0 R 9999 0 R 5 0 R")
    parsed = parse_file(data, "a.pdf")
    assert (parsed.status, parsed.reason) == ("partial", "page 2: unreadable")
    assert [page.strip("# ") for page in parsed.pages] == ["first words", "", "third words"]


def test_numeric_rows_are_rendered_as_table_rows():
    rows = [
        line.replace("$", "").replace(" ", "")
        for line in extract_text(draw_pdf(draw_numeric_rows), "a.pdf").split("\n")
    ]
    assert [row for row in rows if "---" not in row] == [f"|{'|'.join(row)}|".replace(" ", "") for row in NUMERIC_ROWS]


def test_form_fields_comments_properties_and_attachments_are_extracted():
    def draw_form(canvas):
        draw_prose(canvas)
        canvas.setTitle("Lease")
        canvas.acroForm.textfield(name="Tenant", value="Acme Ltd", x=72, y=600)
        canvas.textAnnotation("Too broad", Rect=(72, 500, 90, 520))

    file = pypdfium2.PdfDocument(draw_pdf(draw_form))
    file.new_attachment("notes.txt").set_data(b"Side letter")
    parsed, attached = parse_recursively(save_to_bytes(file), "a.pdf").values()
    assert (parsed.title, parsed.created, attached.pages) == (
        "Lease",
        datetime(2000, 1, 1, tzinfo=UTC),
        ["Side letter"],
    )
    assert all(words in parsed.pages[0] for words in ("Tenant: Acme Ltd", "Comment: Too broad"))


def test_dynamic_xfa_form_is_partial():
    form = b"/NeedsRendering true /AcroForm << /Fields [] /XFA [] >> /Type /Catalog"
    parsed = parse_file(make_pdf("Please wait...").replace(b"/Type /Catalog", form), "a.pdf")
    assert (parsed.status, "XFA" in parsed.reason) == ("partial", True)


def test_password_list_decrypts_pdf():
    assert "words" in extract_text(
        make_pdf("Some words", encrypt="secret"), "a.pdf", ParseContext(passwords=["wrong", "secret"])
    )


def test_ocr_runs_only_on_scanned_page_and_records_confidence():
    data = draw_pdf(draw_prose, lambda canvas: (draw_scan(canvas), canvas.drawString(400, 40, "ACME-000123")))
    parsed = parse_file(data, "a.pdf")
    assert SENTENCE in parsed.pages[1]
    assert parsed.pages[1].count("ACME-000123") == 1
    assert list(parsed.metadata["ocr"]) == ["2"]
    assert 0.9 < parsed.metadata["ocr"]["2"] <= 1
    without_ocr = parse_file(data, "a.pdf", ParseContext(Settings(ocr="off")))
    assert (without_ocr.status, without_ocr.reason) == ("partial", "page 2: needs OCR, which is off")


@pytest.mark.parametrize("first_code_point", [0x64, 0x3B])
def test_garbage_text_layer_is_replaced_by_ocr(first_code_point):
    """The font draws the correct glyphs, but its ToUnicode map is shifted."""
    stream = "begincmap 1 begincodespacerange <00> <ff> endcodespacerange "
    stream += f"1 beginbfrange <61> <7a> <{first_code_point:04x}> endbfrange endcmap"
    data = make_pdf("\n".join(LINES)).replace(b"/BaseFont /Helvetica", b"/ToUnicode 99 0 R /BaseFont /Helvetica")
    data = data.replace(
        b"\nxref", f"\n99 0 obj <</Length {len(stream)}>> stream\n{stream}\nendstream endobj\nxref".encode()
    )
    parsed = parse_file(data, "a.pdf")
    assert (parsed.pages, list(parsed.metadata["ocr"])) == ([SENTENCE], ["1"])


@pytest.mark.parametrize(
    "engine",
    [
        "rapidocr",
        pytest.param("tesseract", marks=pytest.mark.skipif(not shutil.which("tesseract"), reason="not installed")),
    ],
)
def test_tiff_pages_are_recognized_in_every_orientation(engine):
    page = make_scanned_image(*LINES * (1 if engine == "rapidocr" else 4), size=(640, 360))
    first, *others = (page.rotate(angle, expand=True) for angle in (0, 90, 180, 270))
    parsed = parse_file(
        save_to_bytes(first, format="TIFF", save_all=True, append_images=others),
        "a.tif",
        ParseContext(Settings(ocr=engine)),
    )
    assert [text[: len(SENTENCE)] for text in parsed.pages] == [SENTENCE] * 4


def test_prose_is_ordered_by_column_and_tables_by_row():
    def build_column(name, left):
        return [
            TextBox(f"{name} line number {n} of the text", left, 20 + 10 * n, left + 100, 29 + 10 * n) for n in range(3)
        ]

    text = render_in_reading_order(
        [*build_column("right", 120), TextBox("A title across both", 0, 0, 220, 9), *build_column("left", 0)]
    )
    assert [paragraph.split()[0] for paragraph in text.split("\n\n")] == ["A", "left", "right"]
    cells = [
        TextBox(text, 60 * x, 10 * y, 60 * x + 40, 10 * y + 9)
        for y, row in enumerate(NUMERIC_ROWS)
        for x, text in enumerate(row)
    ]
    assert render_in_reading_order(cells).split("\n") == [" ".join(row) for row in NUMERIC_ROWS]


def test_missing_weights_fail_before_the_run(tmp_path):
    with pytest.raises(UnavailableError, match="corpuscle models --pdf auto"):
        check_parsers(Settings(pdf_mode="auto", docling_models=tmp_path))


@pytest.fixture(scope="module")
def untrained_weights(tmp_path_factory):
    """Untrained models with the real architectures, in the directory layout of the real weights."""
    import torch
    import transformers
    from docling_ibm_models.tableformer.models.table04_rs.tablemodel04_rs import TableModel04_rs
    from safetensors.torch import save_model

    torch.manual_seed(0)
    directory = tmp_path_factory.mktemp("weights")
    backbone = transformers.RTDetrResNetConfig(
        embedding_size=8, hidden_sizes=[8] * 4, depths=[1] * 4, out_indices=[2, 3, 4]
    )
    sizes = dict.fromkeys(["d_model", "encoder_hidden_dim", "encoder_ffn_dim", "decoder_ffn_dim"], 32)
    config = transformers.RTDetrV2Config(
        backbone_config=backbone,
        encoder_in_channels=[8] * 3,
        decoder_in_channels=[32] * 3,
        decoder_layers=2,
        num_queries=4,
        id2label={0: "text"},
        **sizes,
    )
    transformers.RTDetrV2ForObjectDetection(config).save_pretrained(directory / docling_layout.LAYOUT_MODEL_DIRECTORY)
    transformers.RTDetrImageProcessor(size={"height": 64, "width": 64}).save_pretrained(
        directory / docling_layout.LAYOUT_MODEL_DIRECTORY
    )
    tags = ["<pad>", "<unk>", "<start>", "<end>", "ecel", "fcel", "lcel", "ucel", "xcel", "nl", "ched", "rhed", "srow"]
    widths = [
        "hidden_dim",
        "tag_attention_dim",
        "tag_embed_dim",
        "tag_decoder_dim",
        "bbox_attention_dim",
        "bbox_embed_dim",
    ]
    model = {
        "type": "TableModel04_rs",
        "name": "small",
        "save_dir": "",
        "enc_image_size": 4,
        "dropout": 0,
        "bbox_classes": 2,
    }
    table = {
        "dataset_wordmap": {"word_map_tag": {tag: number for number, tag in enumerate(tags)}},
        "model": model | dict.fromkeys(widths, 32) | dict.fromkeys(["enc_layers", "dec_layers", "nheads"], 1),
        "train": {"bbox": True},
        "predict": {"max_steps": 4, "pdf_cell_iou_thres": 0.05},
    }
    (tables := directory / docling_layout.TABLE_MODEL_DIRECTORY).mkdir(parents=True)
    (tables / "tm_config.json").write_text(json.dumps(table))
    network = TableModel04_rs(table, {"word_map": table["dataset_wordmap"]}, "cpu")
    save_model(network, str(tables / "tableformer_accurate.safetensors"))
    return directory


@pytest.mark.parametrize(("mode", "sent"), [("accurate", [1, 2]), ("auto", [2])])
def test_pdf_mode_selects_pages_for_docling(untrained_weights, monkeypatch, mode, sent):
    from corpuscle.parsing.formats.office import docling_formats

    converted = []
    render = docling_formats.render_docling_document
    monkeypatch.setattr(
        docling_formats, "render_docling_document", lambda *a: converted.append(text := render(*a)) or text
    )
    parsed = parse_file(
        draw_pdf(draw_prose, draw_numeric_rows),
        "a.pdf",
        ParseContext(Settings(pdf_mode=mode, docling_models=untrained_weights)),
    )
    words = {1: "text layer", 2: "32,765"}
    assert [words[number] in text for number, text in zip(sent, converted, strict=True)] == [True] * len(sent)
    assert [words[number] in page for number, page in enumerate(parsed.pages, 1)] == [True, True]


@pytest.mark.parametrize(
    ("method", "expected_pages"),
    [("_assemble_document", "pages 1-2"), ("_integrate_results", "page 2")],
    ids=["failure", "partial_success"],
)
def test_docling_failure_is_reported_and_retried(untrained_weights, tmp_path, monkeypatch, method, expected_pages):
    from docling.pipeline.standard_pdf_pipeline import StandardPdfPipeline

    original_method = getattr(StandardPdfPipeline, method)

    def inject_failure(pipeline, result, processed=None, **options):
        error = RuntimeError("CUDA out of memory")
        if processed is None:
            raise error
        processed.pages[:] = [page for page in processed.pages if page.page_no != 2]
        processed.failed_pages.append((2, error, None))
        original_method(pipeline, result, processed, **options)

    corpus = Corpus(tmp_path / "corpus", pdf_mode="accurate", docling_models=untrained_weights)
    source = write_tree(tmp_path / "docs", {"a.pdf": draw_pdf(draw_prose, draw_numeric_rows)})
    with monkeypatch.context() as patch:
        patch.setattr(StandardPdfPipeline, method, inject_failure)
        assert run_ingest(corpus, source, vectors=False).statuses == {"partial": 1}
    assert read_file_table(corpus)["reason"][0].startswith(f"{expected_pages}: Docling failed (CUDA out of memory)")
    assert "32,765" in read_texts(corpus)["/docs/a.pdf"]
    assert run_ingest(corpus, None, vectors=False).statuses == {"ok": 1}
