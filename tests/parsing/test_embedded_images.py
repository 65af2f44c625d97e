import base64
import struct
import zlib
from email.message import EmailMessage

import pptx
import pypdfium2
import pytest
from reportlab.lib.utils import ImageReader

from corpuscle.parsing.context import ParseContext
from corpuscle.parsing.document import ParsedFile
from corpuscle.parsing.formats.office import ole
from corpuscle.parsing.ocr import embedded_images
from corpuscle.parsing.registry import parse_file
from corpuscle.schemas.settings import Settings
from tests.support.files import (
    draw_pdf,
    extract_text,
    make_compound_file,
    make_docx,
    make_epub,
    make_scanned_image,
    make_word_97,
    rewrite_zip,
    save_to_bytes,
)

IMAGE_TEXT = "The tenant shall pay the rent monthly"
PROSE = "This paragraph is ordinary text, and there is a good deal of it."
IMAGE = make_scanned_image(IMAGE_TEXT)
PNG = save_to_bytes(IMAGE, format="PNG")
INLINE_IMAGE_HTML = f'<p>{PROSE * 5}</p><img src="data:image/png;base64,{base64.encodebytes(PNG).decode()}">'
NO_OCR = Settings(ocr="off")


def draw_prose(canvas):
    for line in range(20):
        canvas.drawString(72, 800 - 14 * line, PROSE)


def draw_image(canvas):
    canvas.drawImage(ImageReader(IMAGE), 40, 100, 480, 150)


def draw_image_in_form(canvas):
    canvas.beginForm("inner")
    canvas.drawImage(ImageReader(IMAGE), 0, 0, 48, 15)
    canvas.endForm()
    canvas.scale(10, 10)
    canvas.doForm("inner")


def draw_image_in_strips(canvas):
    for top in range(0, 200, 10):
        canvas.drawImage(ImageReader(IMAGE.crop((0, top, 640, top + 10))), 40, 300 - 0.75 * top, 480, 7.5)


@pytest.mark.parametrize("draw", [draw_image, draw_image_in_form, draw_image_in_strips])
def test_pdf_image_next_to_text_is_recognized_or_reported(draw):
    data = draw_pdf(draw_prose, lambda canvas: (draw_prose(canvas), draw(canvas)))
    parsed = parse_file(data, "a.pdf")
    assert (parsed.status, [IMAGE_TEXT in page for page in parsed.pages]) == ("ok", [False, True])
    assert list(parsed.metadata["ocr"]) == ["2"]
    assert parse_file(data, "a.pdf", ParseContext(NO_OCR)).reason == "page 2: needs OCR, which is off"


def test_stamp_annotation_image_is_recognized():
    file = pypdfium2.PdfDocument(draw_pdf(draw_prose))
    raw = pypdfium2.raw
    page = file[0]
    image = pypdfium2.PdfImage.new(file)
    image.set_bitmap(pypdfium2.PdfBitmap.from_pil(IMAGE))
    image.set_matrix(pypdfium2.PdfMatrix().scale(480, 150).translate(40, 100))
    stamp = raw.FPDFPage_CreateAnnot(page, raw.FPDF_ANNOT_STAMP)
    raw.FPDFAnnot_SetRect(stamp, raw.FS_RECTF(40, 250, 520, 100))
    assert raw.FPDFAnnot_AppendObject(stamp, image)
    image._detach_finalizer()  # the stamp owns it now
    raw.FPDFPage_CloseAnnot(stamp)
    assert IMAGE_TEXT in extract_text(save_to_bytes(file), "a.pdf")


def test_ocr_runs_once_on_letterhead_and_skips_logo_and_background(monkeypatch):
    def draw_letter(canvas):
        canvas.drawImage(ImageReader(make_scanned_image("Background", size=(600, 200))), 60, 520, 480, 300)
        canvas.drawImage(ImageReader(make_scanned_image("Logo")), 400, 20, 128, 40)
        draw_prose(canvas)
        draw_image(canvas)

    recognized_images = []
    run_ocr = embedded_images.run_ocr
    monkeypatch.setattr(embedded_images, "_ocr_cache", {})
    monkeypatch.setattr(
        embedded_images, "run_ocr", lambda image, context: recognized_images.append(image) or run_ocr(image, context)
    )
    for page_count in (12, 1):
        parsed = parse_file(draw_pdf(*[draw_letter] * page_count), "a.pdf", ParseContext(may_defer=True))
        assert ([IMAGE_TEXT in page for page in parsed.pages], parsed.deferred) == ([True] * page_count, [])
    assert len(recognized_images) == 1


def build_drawing_record(instance, kind, body):
    return struct.pack("<HHI", instance << 4, kind, 16 + len(body)) + bytes(16) + body


def build_emf(text, options=0):
    header = struct.pack("<II32x4s", 1, 44, b" EMF")
    return header + struct.pack("<II36xIII", 84, 56 + 2 * len(text), len(text), 56, options) + text.encode("utf-16-le")


def build_wmf(function, body):
    return b"\1\0\x09\0" + bytes(14) + struct.pack("<IH", 3 + len(body) // 2, function) + body


def build_rtf(kind, data):
    return rb"{\rtf1 %s{\pict\%s\picw640{\*\blipuid %s}%s}}" % (
        PROSE.encode() * 5,
        kind,
        b"0" * 32,
        data.hex().encode(),
    )


def build_html_mail():
    (message := EmailMessage())["From"] = "a@example.org"
    message.set_content(INLINE_IMAGE_HTML, subtype="html")
    return message.as_bytes()


BLIP = build_drawing_record(0x6E0, 0xF01E, b"\xff" + PNG)
DOCUMENT_BUILDERS = {
    "a.docx": lambda: rewrite_zip(make_docx(PROSE * 5), lambda files: files.update({"word/media/a.png": PNG})),
    "a.epub": lambda: make_epub(f"<p>{PROSE * 5}</p>", {"OEBPS/images/a.png": PNG}),
    "a.html": INLINE_IMAGE_HTML.encode,
    "a.eml": build_html_mail,
    "a.rtf": lambda: build_rtf(b"pngblip", PNG),
    "wordpad.rtf": lambda: build_rtf(b"wmetafile8", build_wmf(0x0F43, bytes(22) + save_to_bytes(IMAGE, format="DIB"))),
    "a.doc": lambda: make_word_97([PROSE * 5], Data=bytes(70) + BLIP),
}


@pytest.mark.parametrize("name", DOCUMENT_BUILDERS)
def test_embedded_image_is_recognized_or_reported(name):
    parsed = parse_file(data := DOCUMENT_BUILDERS[name](), name)
    assert (parsed.status, parsed.pages[0].count(IMAGE_TEXT)) == ("ok", 1)
    without_ocr = parse_file(data, name, ParseContext(NO_OCR))
    assert (without_ocr.status, without_ocr.reason.partition(": ")[2]) == ("partial", "needs OCR, which is off")


def test_xls_image_is_reassembled_from_continuation_records():
    stream = b"".join(
        struct.pack("<HH", kind, len(body)) + body for kind, body in [(0xEB, BLIP[:999]), (0x3C, BLIP[999:])]
    )
    assert IMAGE_TEXT in ole.extract_image_text(
        make_compound_file({"Workbook": stream}), ParsedFile("xls", []), ParseContext()
    )


def test_slide_image_text_is_on_that_slide_page(tmp_path):
    deck = pptx.Presentation()
    first, _ = (deck.slides.add_slide(deck.slide_layouts[0]) for _ in range(2))
    (file := tmp_path / "a.png").write_bytes(PNG)
    first.shapes.add_picture(str(file), 0, 0)
    assert [IMAGE_TEXT in page for page in parse_file(save_to_bytes(deck), "a.pptx").pages] == [True, False]


def test_text_is_extracted_from_metafile():
    compressed_record = build_drawing_record(0x3D4, 0xF01A, bytes(34) + zlib.compress(build_emf("Net sales 32,765")))
    assert extract_text(make_word_97([PROSE], Data=compressed_record), "a.doc").endswith("Net sales 32,765")
    line = struct.pack("<4H", 0, 0, 16, 0) + b"Net sales 32,765"
    assert extract_text(build_rtf(b"wmetafile8", build_wmf(0x0A32, line)), "a.rtf").endswith("Net sales 32,765")
    assert (
        parse_file(build_rtf(b"emfblip", build_emf("shapes", 0x10)), "a.rtf").reason
        == "picture1: its text is stored as shapes"
    )
