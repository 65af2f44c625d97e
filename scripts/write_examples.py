"""Writes the PDF and Word files of examples/, a deal room for a sale between fictional companies."""

from pathlib import Path

import docx
from reportlab.lib.styles import getSampleStyleSheet
from reportlab.platypus import PageBreak, Paragraph, SimpleDocTemplate, Spacer, Table

EXAMPLES = Path(__file__).parent.parent / "examples"
NEW_PAGE = "---"

PDFS = {
    "agreements/share-purchase-agreement.pdf": [
        "# Share Purchase Agreement",
        "This agreement is made on 3 March 2025 between Tidewell Holdings Ltd (the Buyer) and Larkspur Group Ltd "
        "(the Seller), for all the shares of Fernhill Cold Storage Ltd (the Company).",
        "## 1. Price",
        "The purchase price is $18,400,000, payable in cash at closing.",
        "The Buyer shall pay part of it to the escrow agent, as the Escrow Agreement provides.",
        "## 2. Closing",
        "Closing takes place on 30 May 2025, once the consents listed in the Disclosure Letter have been given.",
        NEW_PAGE,
        "## 3. Warranties",
        "The Seller warrants that the Financial Summary is true and fair, and that the Company owns the equipment "
        "listed in Exhibit B. A claim under a warranty must be made within 24 months of closing.",
        "## 4. Competition",
        "For three years after closing the Seller shall not run a cold store within 150 miles of the Company's sites.",
        "## 5. Governing law",
        "This agreement is governed by the laws of the State of Delaware.",
    ],
    "agreements/amendment-1.pdf": [
        "# Amendment No. 1 to the Share Purchase Agreement",
        "This amendment is made on 22 April 2025 between Tidewell Holdings Ltd and Larkspur Group Ltd.",
        "## 1. Background",
        "The Site Survey found that the compressors at the north warehouse must be replaced.",
        "## 2. Change of price",
        "The purchase price is reduced to $17,650,000.",
        "All other terms of the Share Purchase Agreement stay in force.",
    ],
    "agreements/escrow-agreement.pdf": [
        "# Escrow Agreement",
        "This agreement is made on 3 March 2025 under the Share Purchase Agreement. The escrow agent is Quillon "
        "Trust Company.",
        "## 1. Deposit",
        "At closing the Buyer shall deposit $1,200,000 with the escrow agent.",
        "## 2. Release",
        "The escrow agent shall release the deposit to the Seller 18 months after closing, less any open claims.",
    ],
    "finance/financial-summary.pdf": [
        "# Financial Summary",
        "Fernhill Cold Storage Ltd, in thousands of dollars, for the years ended 31 December.",
        [
            ["Item", "2022", "2023", "2024"],
            ["Revenue", "9,120", "10,480", "11,935"],
            ["Energy costs", "2,310", "2,945", "2,870"],
            ["Operating profit", "1,405", "1,610", "2,240"],
        ],
        "The largest customer, Saltmarsh Foods, gave 31% of revenue in 2024.",
    ],
}

DISCLOSURE_LETTER = [
    "# Disclosure Letter",
    "Larkspur Group Ltd makes these disclosures against the warranties in the Share Purchase Agreement.",
    "## Consents",
    "The storage contract with Saltmarsh Foods has a change of control clause: the customer may end it on 60 days' "
    "notice if the Company is sold without its consent.",
    "## Disputes",
    "A haulier claims $84,000 for a load that thawed in August 2024. The Company denies the claim.",
]


def write_pdf(path, blocks):
    """Write `blocks` as a PDF. A block is a Markdown heading, a paragraph, a list of table rows or `NEW_PAGE`."""
    styles = getSampleStyleSheet()
    story = []
    for block in blocks:
        if block == NEW_PAGE:
            story.append(PageBreak())
        elif isinstance(block, list):
            story.append(Table(block, colWidths=100, style=[("GRID", (0, 0), (-1, -1), 0.5, "grey")]))
        else:
            level = len(block) - len(block.lstrip("#"))
            story.append(Paragraph(block.lstrip("# "), styles[f"Heading{level}" if level else "BodyText"]))
        story.append(Spacer(1, 8))
    path.parent.mkdir(parents=True, exist_ok=True)
    SimpleDocTemplate(str(path), title=blocks[0].lstrip("# "), author="", invariant=True).build(story)


def write_docx(path, blocks):
    """Write `blocks`, each a Markdown heading or a paragraph, as a Word file."""
    document = docx.Document()
    document.core_properties.author = document.core_properties.comments = ""
    for block in blocks:
        level = len(block) - len(block.lstrip("#"))
        document.add_paragraph(block.lstrip("# "), f"Heading {level}" if level else None)
    path.parent.mkdir(parents=True, exist_ok=True)
    document.save(path)


if __name__ == "__main__":
    for name, blocks in PDFS.items():
        write_pdf(EXAMPLES / name, blocks)
    write_docx(EXAMPLES / "diligence/disclosure-letter.docx", DISCLOSURE_LETTER)
