"""Builds mail, archives and workbooks for discovery tests."""

import io
import zipfile
from email.message import EmailMessage

import openpyxl


def make_mail(subject, body, attachments=None, date="Mon, 04 Mar 2024 10:00:00 +0000", **headers):
    message = EmailMessage()
    default_headers = {"From": "buyer@example.com", "To": "seller@example.org", "Subject": subject, "Date": date}
    for name, value in (default_headers | {name.replace("_", "-"): value for name, value in headers.items()}).items():
        if value:
            message[name] = value
    message.set_content(body)
    for name, data in (attachments or {}).items():
        data = data.encode() if isinstance(data, str) else data
        message.add_attachment(data, maintype="application", subtype="octet-stream", filename=name)
    if attachments:
        message.set_boundary("boundary")
    return message.as_bytes()


def make_mbox(*messages):
    return b"".join(b"From sender Mon Mar  4 10:00:00 2024\n" + message + b"\n" for message in messages)


def make_zip(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def make_workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(buffer := io.BytesIO())
    return buffer.getvalue()
