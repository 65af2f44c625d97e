"""Builds documents for tests."""

import io
import struct
import zipfile
from email import message_from_bytes
from email.message import EmailMessage
from pathlib import Path
from types import SimpleNamespace

from reportlab.pdfgen.canvas import Canvas

from corpuscle.parsing.formats.office.ole import repack_storage
from corpuscle.parsing.registry import parse_file

EXAMPLES = Path(__file__).parents[2] / "examples"


def write_tree(root, files):
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return root


def make_pdf(*pages, **options):
    buffer = io.BytesIO()
    canvas = Canvas(buffer, invariant=True, **options)
    for page in pages:
        for number, line in enumerate(page.splitlines()):
            canvas.drawString(72, 700 - 14 * number, line)
        canvas.showPage()
    canvas.save()
    return buffer.getvalue()


def draw_pdf(*pages):
    canvas = Canvas(buffer := io.BytesIO(), invariant=True)
    for draw in pages:
        draw(canvas)
        canvas.showPage()
    canvas.save()
    return buffer.getvalue()


def parse_recursively(data, name, context=None, format=None):
    """Return {path: parse result} for a file and its members. An unreadable member maps to its UnreadableError."""
    parsed = parse_file(data, name, context, format)
    results = {name: parsed}
    for member in parsed.members:
        path = f"{name}/{member.name}"
        results |= (
            parse_recursively(member.data, path, context, member.format)
            if isinstance(member.data, bytes)
            else {path: member.data}
        )
    return results


def extract_text(data, name, context=None):
    return parse_file(data, name, context).join_pages()[0]


def save_to_bytes(document, **options):
    document.save(buffer := io.BytesIO(), **options)
    return buffer.getvalue()


def make_zip(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items() if isinstance(files, dict) else files:
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def rewrite_zip(package, change):
    """Return `package` after `change` has edited its {name: bytes} dictionary in place."""
    archive = zipfile.ZipFile(io.BytesIO(package))
    change(files := {name: archive.read(name) for name in archive.namelist()})
    return make_zip(files)


def make_docx(*paragraphs):
    import docx

    document = docx.Document()
    for paragraph in paragraphs:
        document.add_paragraph(paragraph)
    return save_to_bytes(document)


def make_compound_file(tree):
    def make_node(name, content):
        kids = [make_node(*kid) for kid in content.items()] if isinstance(content, dict) else []
        return SimpleNamespace(name=name, kids=kids, entry_type=1 if isinstance(content, dict) else 2)

    def openstream(path, content=tree):
        return openstream(path[1:], content[path[0]]) if path else io.BytesIO(content)

    return repack_storage(SimpleNamespace(openstream=openstream), make_node("", tree), [])


def make_word_97(stories, **streams):
    text = "".join(stories).encode()
    main = bytearray(1024)
    struct.pack_into("<HH", main, 0, 0xA5EC, 0xC1)
    struct.pack_into(f"<{len(stories)}I", main, 0x4C, *map(len, stories))
    pieces = struct.pack("<BI2IHIH", 2, 16, 0, len(text), 0, 0x40000000 | 2 * len(main), 0)
    struct.pack_into("<II", main, 0x1A2, 0, len(pieces))
    return make_compound_file({"WordDocument": bytes(main) + text, "0Table": pieces, **streams})


def make_epub(body, others=None):
    package = '<package xmlns="http://www.idpf.org/2007/opf"><manifest>'
    package += '<item id="a" href="a.xhtml" media-type="application/xhtml+xml"/>'
    book = {
        "mimetype": "application/epub+zip",
        "META-INF/container.xml": '<container xmlns="urn:oasis:names:tc:opendocument:xmlns:container"><rootfiles>'
        '<rootfile full-path="a.opf"/></rootfiles></container>',
        "a.opf": package + '</manifest><spine><itemref idref="a"/></spine></package>',
        "a.xhtml": f"<html><body>{body}</body></html>",
    }
    return make_zip(book | (others or {}))


def make_workbook(**sheets):
    import openpyxl

    book = openpyxl.Workbook(write_only=True)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    return save_to_bytes(book)


def make_mail(body, attachments=None, **headers):
    message = EmailMessage()
    for name, value in {"From": "a@example.org", "To": "b@example.org", "Subject": "Terms", **headers}.items():
        message[name] = value
    message.set_content(body)
    for name, content in (attachments or {}).items():
        if name.endswith(".eml"):
            message.add_attachment(message_from_bytes(content, policy=message.policy), filename=name)
        else:
            message.add_attachment(content, "application", "octet-stream", filename=name)
    return message.as_bytes()


def make_mbox(*messages):
    return b"".join(b"From a@example.org Mon Jan  1 10:00:00 2024\n" + message + b"\n" for message in messages)


def make_scanned_image(*lines, size=(640, 200)):
    from PIL import Image, ImageDraw, ImageFont

    image = Image.new("L", size, "white")
    ImageDraw.Draw(image).multiline_text((24, 24), "\n".join(lines), font=ImageFont.load_default(26), spacing=12)
    return image
