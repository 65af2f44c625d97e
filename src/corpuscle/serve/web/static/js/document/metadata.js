// The References and Details tabs of the document panel.

import { postJson } from "../api.js";
import { h } from "../dom.js";
import { formatDate, formatDateTime, formatLabel, formatNumber } from "../format.js";
import { createBadge } from "../ui/controls.js";
import { bindDocumentLink, createDocumentLink, createPathLabel } from "../ui/path-controls.js";
import { createEmptyState, createShowMoreButton } from "../ui/states.js";

const createSection = (title, ...content) => h("section.metadata-section", h("h3", title), content);

function renderOutgoingReference(reference) {
  const { path, text, line, target, candidates } = reference;
  const sourceLink = bindDocumentLink(h("a.subtle-link", { title: "Show the reference in the text" }, text), path, {
    line,
  });
  if (target) {
    return h("li", sourceLink, createDocumentLink(target, { page: reference.target_page, section: reference.anchor }));
  }
  return h(
    "li",
    sourceLink,
    h(
      ".stack",
      createBadge(candidates.length ? "ambiguous" : "missing"),
      candidates.map((candidate) => createPathLabel(candidate)),
    ),
  );
}

const renderIncomingReference = ({ path, text, line }) =>
  h("li", createPathLabel(path, { line }), h("span.muted", text));

export async function renderReferences(path, snapshot, signal) {
  const renderReferenceList = async (title, isIncoming, renderItem) => {
    const fetchPage = (cursor) => postJson("links", { path, snapshot, back: isIncoming, cursor }, { signal });
    const listing = await fetchPage();
    const listElement = h("ul.detail-list", listing.items.map(renderItem));
    return (
      listing.items.length > 0 &&
      createSection(
        title,
        listElement,
        createShowMoreButton(listing, fetchPage, (nextItems) => listElement.append(...nextItems.map(renderItem))),
      )
    );
  };
  const sections = await Promise.all([
    renderReferenceList("Refers to", false, renderOutgoingReference),
    renderReferenceList("Referred to by", true, renderIncomingReference),
  ]);
  return sections.some(Boolean)
    ? sections
    : createEmptyState("link", "No references", "This document has no incoming or outgoing references.");
}

function renderRevision({ version, action, by: author, time, path, snapshot }) {
  const name =
    action === "delete" ? `Version ${version}` : bindDocumentLink(h("a", `Version ${version}`), path, { snapshot });
  return h("li", h("span", name, ` · ${formatLabel(action)} · ${author}`), h("span.muted", formatDateTime(time)));
}

/** Renders the Details tab. `revisions` (of an upload or note) name their authors, so they replace snapshot history. */
export function renderDetails(readResult, revisions) {
  const { path, outline, versions, history } = readResult;
  const properties = [
    ["Title", readResult.title],
    ["Path", path],
    ["Status", [createBadge(readResult.status), " ", readResult.reason]],
    ["Author", readResult.author],
    ["Created", formatDateTime(readResult.created)],
    ["Modified", formatDateTime(readResult.modified)],
    ["Pages", readResult.page_count > 1 && formatNumber(readResult.page_count)],
    ["SHA-256", readResult.content_id && h("code", readResult.content_id)],
  ];
  const renderHeading = ({ title, level, line, page }) =>
    h(
      `li.level-${level}`,
      bindDocumentLink(h("a", title), path, { line }),
      readResult.page_count > 1 && h("span.muted", `p. ${page}`),
    );
  const renderVersion = ({ path: versionPath, newer, modified }) =>
    h("li", createPathLabel(versionPath), h("span.muted", `${newer ? "Newer" : "Older"} · ${formatDate(modified)}`));
  const renderChange = (entry) =>
    h(
      "li",
      h("span", formatLabel(entry.change), entry.former && ` from ${entry.former}`),
      h("span.muted", formatDateTime(entry.time)),
    );
  return [
    createSection(
      "About",
      h(
        "dl",
        properties.filter(([, value]) => value).map(([name, value]) => [h("dt", name), h("dd", value)]),
      ),
    ),
    outline.length > 0 && createSection("Outline", h("ul.detail-list", outline.map(renderHeading))),
    versions.length > 0 && createSection("Other versions", h("ul.detail-list", versions.map(renderVersion))),
    (revisions.length > 0 || history.length > 0) &&
      createSection(
        "History",
        h("ul.detail-list", revisions.length ? revisions.map(renderRevision) : history.map(renderChange)),
      ),
  ];
}
