// An answer with its citations, calculations, coverage and unresolved references.

import { h } from "../dom.js";
import { collapseWhitespace, formatCount, formatDuration, formatNumber, getBaseName } from "../format.js";
import { createBadge } from "../ui/controls.js";
import { createFileIcon } from "../ui/icons.js";
import { bindDocumentLink, createDocumentLink } from "../ui/path-controls.js";
import { createNotice, renderNotes } from "../ui/states.js";

const WARNINGS_BY_STATUS = {
  conflicting: "The documents disagree. Read the quotes.",
  unsupported: "The quotes do not support this answer. Do not rely on it.",
  out_of_budget: "The explorer reached its limit before it had an answer. Try a narrower question or folder.",
};

function renderCitation({ path, page, quote }, index) {
  const source = h("span.source", createFileIcon(path), h("bdi", getBaseName(path)), h("span.muted", `page ${page}`));
  return h(
    "li",
    bindDocumentLink(
      h(
        "a.citation",
        { title: path },
        h("span.number", index + 1),
        h("span.stack", h("span", `“${collapseWhitespace(quote)}”`), source),
      ),
      path,
      { page, quote },
    ),
  );
}

export function renderAnswer(answer) {
  const { status, citations, calculations, unresolved, coverage, usage } = answer;
  const renderUnresolvedReference = ({ text, path, candidates }) =>
    h(
      "div",
      h("q", text),
      candidates.length ? " is ambiguous, in " : " was not found; it is referenced in ",
      createDocumentLink(path),
    );
  const summaryParts = [
    `Read ${formatNumber(coverage.read)} of ${formatCount(coverage.files, "file")}`,
    coverage.unreadable > 0 && `${formatNumber(coverage.unreadable)} unreadable`,
    formatDuration(usage.seconds),
    formatCount(usage.input_tokens + usage.output_tokens, "token"),
  ];
  return h(
    "section.answer",
    { "aria-label": "Answer" },
    WARNINGS_BY_STATUS[status] && createNotice(WARNINGS_BY_STATUS[status], "warning"),
    h("p.text", { dir: "auto" }, answer.answer),
    citations.length > 0 && h("ol.citations", { "aria-label": "Citations" }, citations.map(renderCitation)),
    calculations.map(({ expression, values }) => h("code.calculation", `${expression} = ${values.join(", ")}`)),
    unresolved.length > 0 && createNotice(unresolved.map(renderUnresolvedReference)),
    renderNotes(answer),
    h("footer", createBadge(status), h("span.muted", summaryParts.filter(Boolean).join(" · "))),
  );
}
