// The Refresh page: the last refresh's report, and the files that could not be fully parsed.

import { postJson } from "../api.js";
import { h } from "../dom.js";
import {
  capitalizeSentence,
  formatBytes,
  formatDateTime,
  formatDuration,
  formatLabel,
  formatNumber,
  formatPercent,
} from "../format.js";
import { buildHash } from "../router.js";
import { createBadge, createSegmentedControl, createStatistic, createTable } from "../ui/controls.js";
import { createPathLabel } from "../ui/path-controls.js";
import { createEmptyState, createNotice, createShowMoreButton, loadRegion } from "../ui/states.js";

const CHANGE_TYPES = ["added", "changed", "removed", "unchanged"];

function renderSources(report) {
  const renderRow = (source) =>
    h(
      "tr",
      h(
        "td",
        h("a", { href: buildHash("browse", source.mount) }, source.mount),
        source.error && h("small.failed", capitalizeSentence(source.error)),
      ),
      CHANGE_TYPES.map((name) => h("td", formatNumber(source[name]))),
    );
  return (
    report?.sources.length > 0 &&
    createTable("Sources", ["Source", ...CHANGE_TYPES.map(formatLabel)], report.sources.map(renderRow))
  );
}

async function renderExceptions(statuses, selectedStatus, signal) {
  const exceptionCounts = Object.entries(statuses).filter(([status]) => status !== "ok");
  if (!exceptionCounts.length) {
    return createEmptyState("check", "Every file was read", "There are no encrypted, corrupt or unsupported files.");
  }
  const fetchPage = (cursor) =>
    postJson("exceptions", { where: selectedStatus ? `status=${selectedStatus}` : null, cursor }, { signal });
  const renderRow = ({ path, status, reason }) =>
    h("tr", h("td", createPathLabel(path)), h("td", createBadge(status)), h("td", capitalizeSentence(reason ?? "")));
  const listing = await fetchPage();
  const element = createTable("Exceptions", ["File", "Status", "Reason"], listing.items.map(renderRow));
  const choices = [
    ["", "All"],
    ...exceptionCounts.map(([status, fileCount]) => [
      status,
      [formatLabel(status), h("span.count", formatNumber(fileCount))],
    ]),
  ];
  return [
    h(
      ".row",
      createSegmentedControl("Status", choices, selectedStatus, (status) => buildHash("refresh", "/", { status })),
    ),
    element,
    createShowMoreButton(listing, fetchPage, (items) => element.querySelector("tbody").append(...items.map(renderRow))),
  ];
}

export function renderRefreshPage(container, { params }, signal) {
  const body = h(".stack.gap-large");
  container.append(h("h1", "Last refresh"), body);
  loadRegion(body, async () => {
    const [lastRefresh, status] = await Promise.all([
      postJson("last_refresh", {}, { signal }),
      postJson("status", {}, { signal }),
    ]);
    const readableCount = status.statuses.ok ?? 0;
    const timingSummary = lastRefresh.started
      ? [
          createBadge(lastRefresh.failed ? "failed" : "done"),
          `${formatDateTime(lastRefresh.started)} · took ${formatDuration(lastRefresh.seconds)}`,
        ]
      : "No source has been ingested yet";
    return [
      h(".row.muted", timingSummary, ` · now at snapshot ${status.snapshot}`),
      lastRefresh.failed &&
        createNotice(
          lastRefresh.report?.error
            ? capitalizeSentence(lastRefresh.report.error)
            : "The last refresh failed, so some files may be out of date. An administrator can see why.",
          "error",
        ),
      h(
        ".stats",
        createStatistic(formatNumber(status.files), `Files that you can see, ${formatBytes(status.bytes)}`),
        createStatistic(formatNumber(readableCount), "Read in full"),
        createStatistic(formatNumber(status.files - readableCount), "Exceptions"),
        createStatistic(formatPercent(status.vector_coverage), "Searchable by meaning"),
      ),
      renderSources(lastRefresh.report),
      h("h2", "Exceptions"),
      await renderExceptions(status.statuses, params.status ?? "", signal),
    ];
  });
  return { title: "Last refresh" };
}
