"""Deterministic generators of a very long PDF and a very large mailbox, built from the public corpora."""

import base64
import email
import itertools
import random
import re
import tarfile
import textwrap
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime
from pathlib import Path

import pypdfium2

THREAD_LENGTHS = (1, 1, 1, 1, 2, 2, 3, 4, 6, 12)
QUOTED_CHARS = 6000
ATTACHMENT_RATE = 0.06
DUPLICATE_RATE = 0.05
REPORT_RATE = 0.1
PRIVILEGED_RATE = 0.01


def write_pdf(corpora, path, page_count):
    """Concatenate company filings, with their tables, fonts and images, into a PDF of `page_count` pages."""
    filings = sorted((Path(corpora) / "financebench" / "docs").glob("*.pdf"))
    random.Random(0).shuffle(filings)
    combined_pdf = pypdfium2.PdfDocument.new()
    for filing in itertools.cycle(filings):
        if len(combined_pdf) >= page_count:
            break
        source = pypdfium2.PdfDocument(filing)
        combined_pdf.import_pages(source, list(range(min(len(source), page_count - len(combined_pdf)))))
        source.close()
    combined_pdf.save(path)
    combined_pdf.close()


def write_mailbox(corpora, path, message_count):
    """Write an mbox of threads with quoted replies, attachments, duplicates and a daily report.

    About one message in a hundred says "attorney-client privileged".
    """
    with Path(path).open("wb") as file:
        for message in itertools.islice(_MailboxGenerator(Path(corpora)).generate_messages(), message_count):
            file.write(b"From mailer Mon Jan  1 00:00:00 2001\n" + message.replace(b"\nFrom ", b"\n>From ") + b"\n")


def _read_archive_members(archive):
    with tarfile.open(archive) as files:
        return [files.extractfile(entry).read() for entry in files if entry.isfile()]


class _MailboxGenerator:
    def __init__(self, corpora):
        self.random = random.Random(0)
        mails = [
            email.message_from_bytes(data) for data in _read_archive_members(corpora / "enron-topics" / "docs.tar.gz")
        ]
        text = " ".join(" ".join(str(mail.get_payload()).split()) for mail in mails)
        self.sentences = sorted(set(re.findall(r"(?<=\. )[A-Z][A-Za-z0-9 ,']{30,200}\.(?= )", text)))
        self.subjects = sorted({" ".join(str(mail["Subject"]).split(":")[-1].split()) for mail in mails} - {""})
        self.people = sorted({str(mail["From"]) for mail in mails})
        self.contracts = _read_archive_members(corpora / "cuad" / "docs.tar.gz")
        self.pdfs = [file.read_bytes() for file in sorted((corpora / "acquisition" / "docs").rglob("*.pdf"))]
        self.numbers = itertools.count()

    def generate_messages(self):
        while True:
            for message in self._generate_thread():
                yield message
                if self.random.random() < DUPLICATE_RATE:
                    yield b"X-Folder: All documents\n" + message

    def _generate_thread(self):
        is_report = self.random.random() < REPORT_RATE
        subject = "Daily report" if is_report else self.random.choice(self.subjects)
        people = self.random.sample(self.people, self.random.randint(2, 5))
        message_ids = []
        quoted = ""
        for _ in range(1 if is_report else self.random.choice(THREAD_LENGTHS)):
            number = next(self.numbers)
            sender, *recipients = self.random.sample(people, len(people))
            sent = format_datetime(datetime(2001, 1, 1, tzinfo=UTC) + timedelta(minutes=11 * number))
            headers = {
                "Message-ID": f"<{number}@mail.example>",
                "Date": sent,
                "From": sender,
                "To": ", ".join(recipients),
                "Subject": f"Re: {subject}" if message_ids else subject,
                "References": " ".join(message_ids),
                "MIME-Version": "1.0",
            }
            sentences = self.random.sample(self.sentences, self.random.randint(1, 8))
            if self.random.random() < PRIVILEGED_RATE:
                sentences.append("This is attorney-client privileged.")
            body = f"{textwrap.fill(' '.join(sentences), 76)}\n{quoted}"
            head = "".join(f"{name}: {value}\n" for name, value in headers.items() if value)
            yield (head + self._build_content(body, number)).encode()
            message_ids.append(headers["Message-ID"])
            quoted = f"\nOn {sent}, {sender} wrote:\n{textwrap.indent(body[:QUOTED_CHARS], '> ')}\n"

    def _build_content(self, body, number):
        text = f"Content-Type: text/plain; charset=utf-8\n\n{body}"
        if self.random.random() >= ATTACHMENT_RATE:
            return text
        name, data = self._build_attachment(number)
        return (
            f'Content-Type: multipart/mixed; boundary="=_"\n\n--=_\n{text}\n--=_\n'
            f'Content-Type: application/octet-stream\nContent-Disposition: attachment; filename="{name}"\n'
            f"Content-Transfer-Encoding: base64\n\n{base64.encodebytes(data).decode()}--=_--\n"
        )

    def _build_attachment(self, number):
        match self.random.randrange(3):
            case 0:
                return "draft.txt", f"Draft {number}\n\n".encode() + self.random.choice(self.contracts)
            case 1:
                rows = (f"{self.random.choice(self.people)},{self.random.randrange(10**6)}\n" for _ in range(60))
                return "positions.csv", "".join(["trader,volume\n", *rows]).encode()
            case _:  # the trailing PDF comment gives each file a distinct hash
                return "signed.pdf", self.random.choice(self.pdfs) + f"% {number}\n".encode()
