// Displays a document at a position and loads more on scroll. The render route returns chunks of HTML (`sheets`).

import { postJson } from "../api.js";
import { h } from "../dom.js";
import { collapseWhitespace } from "../format.js";
import { createButton } from "../ui/controls.js";
import { bindDocumentLink } from "../ui/path-controls.js";
import { createNotice } from "../ui/states.js";
import { highlightQuote, highlightWords } from "./highlighting.js";

// The only HTML that the app parses is the render route's output, in which the document's HTML is escaped.
const policyOptions = { createHTML: (html) => html };
const policy = globalThis.trustedTypes?.createPolicy("document", policyOptions) ?? policyOptions;

export const parsePositiveInteger = (text) => (/^[1-9]\d{0,8}$/.test(text ?? "") ? Number(text) : null);

function renderSheet(sheet, path, pageCount, words) {
  const content = h(".prose", { dir: "auto" });
  content.innerHTML = policy.createHTML(sheet.html);
  for (const link of content.querySelectorAll("a[data-anchor]")) {
    bindDocumentLink(link, link.dataset.path ?? path, { section: link.dataset.anchor });
  }
  for (const table of content.querySelectorAll("table")) {
    const scrollContainer = h(".scroll-container");
    table.replaceWith(scrollContainer);
    scrollContainer.append(table);
  }
  if (words.length) highlightWords([content], words);
  const heading = sheet.starts_page && pageCount > 1 && h(".page-number", `Page ${sheet.page} of ${pageCount}`);
  return h("section.sheet", { "data-sheet": sheet.number, "data-page": sheet.page }, heading, content);
}

/** Returns `content`, the elements to display, and `scrollToPosition`, to call after they are attached. */
export async function loadViewer(path, position, isPlainText, signal) {
  const fetchSheets = (range) =>
    postJson(
      "render",
      { path, plain: isPlainText, snapshot: parsePositiveInteger(position.snapshot), ...range },
      { signal },
    );
  const initialResponse = await fetchSheets({
    page: parsePositiveInteger(position.page),
    line: parsePositiveInteger(position.line),
    section: position.section,
    quote: position.quote,
  });
  const words = (position.words ?? "").split(" ").filter(Boolean);
  const renderSheets = (response) =>
    response.sheets.map((sheet) => renderSheet(sheet, path, initialResponse.page_count, words));
  const sheetContainer = h(".sheets", renderSheets(initialResponse));

  function createLoadMoreButton(before) {
    const getNextSheetNumber = () =>
      before ? Number(sheetContainer.firstChild.dataset.sheet) - 1 : Number(sheetContainer.lastChild.dataset.sheet) + 1;
    const isFullyLoaded = () => getNextSheetNumber() < 1 || getNextSheetNumber() > initialResponse.sheet_count;
    if (isFullyLoaded()) return null;
    const moreButton = createButton(
      before ? "Show previous" : "Show more",
      before ? "up" : "down",
      async () => {
        moreButton.disabled = true;
        try {
          const newSheets = renderSheets(await fetchSheets({ sheet: getNextSheetNumber(), before }));
          if (before) sheetContainer.prepend(...newSheets);
          else sheetContainer.append(...newSheets);
        } finally {
          moreButton.disabled = false;
        }
        if (isFullyLoaded()) moreButton.remove();
      },
      "more",
    );
    if (!before) {
      const observer = new IntersectionObserver((entries) => {
        if (entries.at(-1).isIntersecting) moreButton.click();
      });
      observer.observe(moreButton);
      signal.addEventListener("abort", () => observer.disconnect());
    }
    return moreButton;
  }

  const sheet = sheetContainer.querySelector(`[data-sheet="${initialResponse.sheet}"]`);
  const block = [...sheet.querySelectorAll("[data-line]")].findLast(
    (element) => Number(element.dataset.line) <= initialResponse.line,
  );
  const marks = initialResponse.quote
    ? highlightQuote([...sheetContainer.querySelectorAll(".prose")], initialResponse.quote, block ?? sheet)
    : [];
  if (!marks.length && (initialResponse.quote || (position.line && !words.length))) block?.classList.add("highlighted");
  const missingQuoteNotice =
    position.quote &&
    !initialResponse.quote &&
    createNotice(
      ["This document no longer contains the quote: ", h("q", collapseWhitespace(position.quote))],
      "warning",
    );

  function scrollToPosition() {
    if (missingQuoteNotice) return;
    const firstWordMark =
      words.length &&
      [...sheet.querySelectorAll("mark")].find(
        (mark) => !block || block.compareDocumentPosition(mark) & Node.DOCUMENT_POSITION_FOLLOWING,
      );
    const scrollTarget =
      marks[0] || firstWordMark || ((initialResponse.quote || position.line || position.section) && block);
    if (scrollTarget) scrollTarget.scrollIntoView({ block: "center" });
    else if (initialResponse.sheet > 1) sheet.scrollIntoView({ block: "start" });
  }
  return {
    content: [missingQuoteNotice, createLoadMoreButton(true), sheetContainer, createLoadMoreButton(false)],
    scrollToPosition,
  };
}
