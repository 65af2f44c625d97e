// The table of a directory's entries.

import { enableRovingTabIndex, h } from "../dom.js";
import { formatBytes, formatCount, formatDate, formatDateTime, getBaseName, getParentPath } from "../format.js";
import { buildDocumentHash, buildHash, buildHashWithParams, navigateTo } from "../router.js";
import { createBadge, createIconButton, createTable } from "../ui/controls.js";
import { createFileIcon, createIcon } from "../ui/icons.js";
import { bindDocumentLink } from "../ui/path-controls.js";
import { showToast, withErrorToast } from "../ui/toast.js";
import { registerDragSource, registerDropTarget } from "./drag-and-drop.js";
import { getEntryActions, showActionsMenu } from "./entry-actions.js";
import { createSharedIndicator } from "./sharing.js";

const COLUMNS = { name: "Name", date: "Modified", size: "Size" };

async function runShortcutAction(key, entry) {
  const actionGroups = await getEntryActions(entry);
  const action = actionGroups.flat().find((candidate) => candidate?.key === key);
  return action ? action.run() : showToast(`You cannot change ${getBaseName(entry.path)}.`, { failed: true });
}

export function renderEntryRow(entry, directory, shares) {
  const { path, kind, files: fileCount, status, reason } = entry;
  const isDirectory = kind === "folder";
  const openEntry = () => navigateTo(isDirectory ? buildHash("browse", path) : buildDocumentHash(path));
  const link = h(
    "a",
    { href: buildHash("browse", path), tabindex: -1, draggable: "false" },
    h("bdi", getBaseName(path)),
  );
  const memberBadge =
    !isDirectory &&
    fileCount > 0 &&
    h("a.badge", { href: buildHash("browse", path), tabindex: -1 }, `${formatCount(fileCount, "file")} inside`);
  const actionsButton = createIconButton(`Actions for ${getBaseName(path)}`, "more", (event) => {
    element.focus();
    return showActionsMenu(event, entry);
  });
  actionsButton.tabIndex = -1;
  const handleKeyDown = withErrorToast((event) => {
    if (event.key === "Enter") {
      event.preventDefault();
      return openEntry();
    }
    if (event.key === "F2" || event.key === "Delete") return runShortcutAction(event.key, entry);
  });
  const element = h(
    "tr",
    {
      tabindex: -1,
      "data-path": path,
      onkeydown: handleKeyDown,
      onclick: (event) => {
        if (!event.target.closest("a, button")) openEntry();
      },
      oncontextmenu: withErrorToast((event) => showActionsMenu(event, entry)),
    },
    h(
      "td",
      h(
        ".name",
        createFileIcon(path, kind),
        isDirectory ? link : bindDocumentLink(link, path),
        isDirectory && createSharedIndicator(shares, path),
        status && status !== "ok" && createBadge(status, reason),
        memberBadge,
        getParentPath(path) !== directory && h("small", getParentPath(path).slice(directory.length).replace(/^\//, "")),
      ),
    ),
    h("td.muted", { title: formatDateTime(entry.modified) }, formatDate(entry.modified)),
    h("td.muted", isDirectory ? formatCount(fileCount ?? 0, "file") : formatBytes(entry.size)),
    h("td", actionsButton),
  );
  return registerDragSource(isDirectory ? registerDropTarget(element, path) : element, path);
}

/** Creates the table. If `order` is null, the columns are not sortable. */
export function createListingTable(rows, order) {
  const isAscending = order && (order.sort === "name") !== order.reverse;
  const renderHeading = ([sort, text]) => {
    if (!order) return text;
    const isSortColumn = sort === order.sort;
    const handleClick = () => {
      const changes = { sort: sort === "name" ? null : sort, reverse: isSortColumn && !order.reverse ? 1 : null };
      navigateTo(buildHashWithParams(changes), { replace: true });
    };
    const arrow = isSortColumn && createIcon(isAscending ? "up" : "down");
    return h("button.sort", { onclick: handleClick, "data-sort": sort }, text, arrow);
  };
  const element = createTable(
    "Files",
    [...Object.entries(COLUMNS).map(renderHeading), h("span.visually-hidden", "Actions")],
    rows,
  );
  element.firstChild.classList.add("listing");
  element
    .querySelector(`[data-sort="${order?.sort}"]`)
    ?.parentNode.setAttribute("aria-sort", isAscending ? "ascending" : "descending");
  rows[0].tabIndex = 0;
  enableRovingTabIndex(element.querySelector("tbody"), "tr");
  return element;
}
