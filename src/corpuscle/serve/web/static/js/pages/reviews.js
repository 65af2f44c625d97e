// The Reviews page: the list of scans and review grids, and one job's progress or result.

import { downloadFile, getJson, postJson } from "../api.js";
import { h, setChildren } from "../dom.js";
import { capitalizeSentence, formatDateTime, formatNumber } from "../format.js";
import { showGridDialog, showScanDialog } from "../review/forms.js";
import { renderGridResult, renderScanResult } from "../review/results.js";
import { buildHash } from "../router.js";
import { createBadge, createButton, createTable } from "../ui/controls.js";
import { createIcon } from "../ui/icons.js";
import { createEmptyState, createNotice, loadRegion } from "../ui/states.js";

const POLL_INTERVAL_MS = 700;
const JOB_KINDS = {
  scan: { label: "Scan", iconName: "scan", renderResult: renderScanResult },
  batch: { label: "Review grid", iconName: "grid", renderResult: renderGridResult },
};

const createProgressBar = ({ done, total }) =>
  h("progress", { max: total || 1, "aria-label": "Progress", ...(total > 0 && { value: done }) });

/** Loads `region`, and reloads it each time `renderContent` calls the `schedulePoll` callback that it receives. */
function pollRegion(region, signal, renderContent) {
  const schedulePoll = () =>
    setTimeout(() => {
      if (!signal.aborted) refreshRegion();
    }, POLL_INTERVAL_MS);
  const refreshRegion = async () => {
    const focusedHref = region.contains(document.activeElement) && document.activeElement.href;
    await loadRegion(region, () => renderContent(schedulePoll));
    if (focusedHref && document.activeElement === document.body) {
      [...region.querySelectorAll("a")].find((link) => link.href === focusedHref)?.focus();
    }
  };
  refreshRegion();
}

function renderJobList(container, directory, signal) {
  const createActionCard = (iconName, title, text, showForm) =>
    h(
      "button.card.action-card",
      { onclick: () => showForm(directory) },
      h(".icon-circle", createIcon(iconName)),
      h("span.stack", h("strong", title), h("span.muted", text)),
    );
  const list = h(".stack");
  container.append(
    h("h1", "Reviews"),
    h(
      ".action-cards",
      createActionCard(
        "scan",
        "New scan",
        "Classify every document in a folder, with a supporting quote.",
        showScanDialog,
      ),
      createActionCard(
        "grid",
        "New review grid",
        "Ask the same questions of every document, and get a table of cited answers.",
        showGridDialog,
      ),
    ),
    list,
  );
  const renderJobRow = (job) =>
    h(
      "tr",
      h(
        "td",
        h(
          "a.document-link",
          { href: buildHash("reviews", `/${job.id}`), title: JOB_KINDS[job.kind].label },
          createIcon(JOB_KINDS[job.kind].iconName),
          h("bdi", job.subject),
        ),
      ),
      h("td.muted", job.folder),
      h("td.muted", formatDateTime(job.created)),
      h("td", job.state === "running" ? createProgressBar(job) : createBadge(job.state)),
    );
  pollRegion(list, signal, async (schedulePoll) => {
    const { items } = await getJson("jobs", { signal });
    if (items.some((job) => job.state === "running")) schedulePoll();
    return items.length
      ? createTable("Reviews", ["Review", "Folder", "Started", "State"], items.map(renderJobRow))
      : createEmptyState(
          "scan",
          "No reviews yet",
          "Reviews that you start are listed here. They keep running if you leave the page.",
        );
  });
}

function renderJob(container, id, signal) {
  const title = h("h1", "Review");
  const actions = h(".row");
  const summary = h(".row.muted");
  const body = h(".stack.gap-large");
  const breadcrumbs = h(
    "nav.breadcrumbs",
    { "aria-label": "Breadcrumbs" },
    h("a.subtle-link", { href: buildHash("reviews") }, "Reviews"),
    createIcon("right"),
    title,
  );
  container.append(h("header.row.wrap", breadcrumbs, actions), summary, body);
  const route = `jobs/${encodeURIComponent(id)}`;
  let renderedState;
  pollRegion(body, signal, async (schedulePoll) => {
    const job = await getJson(route, { signal });
    const { label: kindLabel, renderResult } = JOB_KINDS[job.kind];
    if (job.state !== renderedState) {
      const createExportButton = (format, text) =>
        createButton(text, "download", () =>
          downloadFile(`${route}/export`, { query: { format } }, `${job.kind}-${job.id}.${format}`),
        );
      setChildren(title, job.subject);
      renderedState = job.state;
      setChildren(
        summary,
        createBadge(renderedState),
        `${kindLabel} of ${job.folder} · ${formatDateTime(job.created)}`,
      );
      setChildren(
        actions,
        renderedState === "running" && createButton("Cancel", "close", () => postJson(`${route}/cancel`)),
        renderedState === "done" && [createExportButton("xlsx", "Excel"), createExportButton("csv", "CSV")],
      );
    }
    if (renderedState === "done") return renderResult(job, signal);
    if (renderedState === "failed") return createNotice(capitalizeSentence(job.error), "error");
    if (renderedState === "cancelled") {
      return createEmptyState("close", "Cancelled", "Progress is saved. Start the same review again to resume it.");
    }
    schedulePoll();
    return h(
      ".card.stack",
      h("strong", job.total ? `${formatNumber(job.done)} of ${formatNumber(job.total)} done` : "Starting…"),
      createProgressBar(job),
      h("span.muted", "The review keeps running if you leave this page."),
    );
  });
}

export function renderReviewsPage(container, { path, params }, signal) {
  if (path === "/") renderJobList(container, params.in, signal);
  else renderJob(container, path.slice(1), signal);
  return { title: "Reviews" };
}
