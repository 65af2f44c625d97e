// The results of a scan or a review grid.

import { getJson } from "../api.js";
import { showTagDialog } from "../document/tags.js";
import { h, setChildren } from "../dom.js";
import {
  capitalizeSentence,
  collapseWhitespace,
  formatCount,
  formatLabel,
  formatNumber,
  formatPercent,
  getBaseName,
} from "../format.js";
import { createBadge, createButton, createStatistic, createTable } from "../ui/controls.js";
import { bindDocumentLink, createPathLabel } from "../ui/path-controls.js";
import { createEmptyState, createShowMoreButton, renderNotes } from "../ui/states.js";

const PAGE_SIZE = 1000;

/** Returns [the report with its first page of items, fetchPage]. */
async function fetchResults(job, signal) {
  const fetchPage = async (offset = 0) => {
    const report = await getJson(`jobs/${job.id}/result`, { query: { offset, limit: PAGE_SIZE }, signal });
    return { ...report, next: offset + PAGE_SIZE < report.total ? offset + PAGE_SIZE : null };
  };
  return [await fetchPage(), fetchPage];
}

function describeRecall({ low, high, estimate, confidence, sampled, unknown, undecided, relative_to: referenceModel }) {
  const bounds = `between ${formatPercent(low)} and ${formatPercent(high)}`;
  const interval = `${bounds} with ${formatPercent(confidence)} confidence, from a sample of ${formatNumber(sampled)}`;
  let recall = bounds;
  if (low === high) recall = `${formatPercent(estimate)} (exact)`;
  else if (sampled) recall = `${formatPercent(estimate)} (${interval})`;
  return [
    `Recall is ${recall}, as judged by the model “${referenceModel}”. Documents that this model would wrongly skip are not counted as missed.`,
    unknown > 0 && ` The model gave no usable verdict for ${formatCount(unknown, "document")}.`,
    undecided > 0 && ` It was undecided on ${formatCount(undecided, "document")}.`,
  ];
}

function renderVerdictRow({ path, verdict, quote, page, reason, by: decidedBy }) {
  const evidence = quote
    ? bindDocumentLink(h("a.subtle-link", `“${collapseWhitespace(quote)}”`, h("span.muted", ` p. ${page}`)), path, {
        page,
        quote,
      })
    : h("span.muted", capitalizeSentence(reason ?? (decidedBy === "ranker" ? "ranked low, and not read in full" : "")));
  return h("tr", h("td", createPathLabel(path, { page, quote })), h("td", createBadge(verdict)), h("td", evidence));
}

export async function renderScanResult(job, signal) {
  const [report, fetchPage] = await fetchResults(job, signal);
  const { items } = report;
  const element = createTable("Verdicts", ["Document", "Verdict", "Evidence"], items.map(renderVerdictRow));
  const tagRelevantDocuments = async () => {
    const paths = [];
    const hasMoreRelevant = () => paths.length < report.verdicts.relevant; // relevant documents are listed first
    let page = report;
    while (true) {
      paths.push(...page.items.filter(({ verdict }) => verdict === "relevant").map(({ path }) => path));
      if (!hasMoreRelevant() || !page.next) break;
      page = await fetchPage(page.next);
    }
    await showTagDialog(paths, formatCount(paths.length, "relevant document"));
  };
  return [
    h(
      ".stats",
      ["relevant", "maybe", "skip", "unreadable"].map((verdict) =>
        createStatistic(
          formatNumber(report.verdicts[verdict] ?? 0),
          verdict === "skip" ? "Skipped" : formatLabel(verdict),
        ),
      ),
    ),
    h(
      ".row",
      h("p.muted.grow", describeRecall(report.recall)),
      report.verdicts.relevant > 0 && createButton("Tag relevant documents", "tag", tagRelevantDocuments),
    ),
    renderNotes(report),
    items.length ? element : createEmptyState("scan", "No documents", "The folder contains no files."),
    createShowMoreButton(report, fetchPage, (nextItems) =>
      element.querySelector("tbody").append(...nextItems.map(renderVerdictRow)),
    ),
  ];
}

function renderCell(item) {
  if (!item) return h("td");
  const { status, answer, value, unit, citations } = item;
  const renderCitation = ({ path, page, quote }) =>
    bindDocumentLink(
      h("a.badge", { title: collapseWhitespace(quote) }, item.path ? "" : `${getBaseName(path)}, `, `p. ${page}`),
      path,
      {
        page,
        quote,
      },
    );
  if (status === "not_found") return h("td.muted", { title: answer }, "Not found");
  return h(
    "td",
    { title: value && answer },
    h("span", value ? [value, unit && ` ${unit}`] : answer),
    h(".row.wrap", status !== "answered" && createBadge(status), citations.map(renderCitation)),
  );
}

function renderGrid(items) {
  if (!items[0].path) {
    return createTable(
      "Answers",
      ["Question", "Answer"],
      items.map((item) => h("tr", h("td", item.question), renderCell(item))),
    );
  }
  const documents = [...Map.groupBy(items, (item) => item.path)];
  const questions = documents[0][1].map((item) => item.question);
  const element = createTable(
    "Answers",
    ["Document", ...questions],
    documents.map(([path, cells]) =>
      h(
        "tr",
        h("td", createPathLabel(path)),
        questions.map((_, index) => renderCell(cells[index])),
      ),
    ),
  );
  element.firstChild.classList.add("grid");
  return element;
}

export async function renderGridResult(job, signal) {
  const [report, fetchPage] = await fetchResults(job, signal);
  if (!report.items.length) return createEmptyState("grid", "No documents", "No file in the folder matched.");
  const items = [...report.items];
  const gridContainer = h("div", renderGrid(report.items));
  return [
    h(
      ".stats",
      createStatistic(formatNumber(report.total), "Cells"),
      Object.entries(report.statuses).map(([status, cellCount]) =>
        createStatistic(formatNumber(cellCount), formatLabel(status)),
      ),
    ),
    renderNotes(report),
    gridContainer,
    createShowMoreButton(report, fetchPage, (nextItems) => {
      items.push(...nextItems);
      setChildren(gridContainer, renderGrid(items));
    }),
  ];
}
