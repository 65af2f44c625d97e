// The directory page: breadcrumbs, actions, filters and the listing.

import { apiEvents, postJson } from "../api.js";
import { registerDropTarget } from "../browse/drag-and-drop.js";
import { createNote } from "../browse/editor.js";
import { showActionsMenu } from "../browse/entry-actions.js";
import { showNewDirectoryDialog } from "../browse/file-operations.js";
import { createListingTable, renderEntryRow } from "../browse/listing.js";
import { fetchShares, showShareDialog } from "../browse/sharing.js";
import { chooseFiles, uploadFiles } from "../browse/uploads.js";
import { h, isFormFieldEvent, setChildren } from "../dom.js";
import {
  formatBytes,
  formatCount,
  formatNumber,
  getBaseName,
  getParentPath,
  isWithinDirectory,
  listPathPrefixes,
} from "../format.js";
import { buildHash, buildHashWithParams, getCurrentRoute, navigateTo } from "../router.js";
import { createButton, createIconButton, createSelect } from "../ui/controls.js";
import { createIcon } from "../ui/icons.js";
import { openMenu } from "../ui/menu.js";
import { highlightOpenDocument } from "../ui/path-controls.js";
import { createEmptyState, createShowMoreButton, loadRegion } from "../ui/states.js";
import { withErrorToast } from "../ui/toast.js";

const PAGE_SIZE = 200;
const DEBOUNCE_MS = 200;
const AGE_CHOICES = [
  ["", "Any time"],
  ["1", "Past day"],
  ["7", "Past week"],
  ["30", "Past month"],
  ["365", "Past year"],
];
const COMPARATORS = {
  name: (a, b) => getBaseName(a.path).localeCompare(getBaseName(b.path)),
  date: (a, b) => new Date(b.modified) - new Date(a.modified),
  size: (a, b) => b.size - a.size,
};

function createBreadcrumbs(path) {
  const createBreadcrumb = (directory) => [
    registerDropTarget(
      h("a.subtle-link", { href: buildHash("browse", directory) }, h("bdi", getBaseName(directory))),
      directory,
    ),
    createIcon("right"),
  ];
  return h(
    "nav.breadcrumbs",
    { "aria-label": "Breadcrumbs" },
    listPathPrefixes(path).slice(0, -1).map(createBreadcrumb),
    h("h1", h("bdi", getBaseName(path))),
  );
}

const createUploadButton = (path) =>
  createButton("Upload", "upload", () => chooseFiles(withErrorToast((files) => uploadFiles(path, files))), "primary");

function renderDirectoryActions(details, listing) {
  const { path, can_write: isWritable } = details;
  const menuItems = [
    { text: "Note", icon: "text", run: () => createNote(details) },
    { text: "Folder", icon: "new-folder", run: () => showNewDirectoryDialog(path) },
  ];
  return [
    details.can_share && details.kind === "folder" && createButton("Share", "people", () => showShareDialog(path)),
    isWritable &&
      details.kind === "folder" && [
        createButton("New", "plus", (event) => openMenu(event, [menuItems])),
        createUploadButton(path),
      ],
    createIconButton("Folder actions", "more", (event) =>
      showActionsMenu(event, { path, kind: details.kind, files: listing.files }),
    ),
  ];
}

function renderSummary(details, listing, shares) {
  const recipientNames = new Set(
    shares.filter((share) => isWithinDirectory(details.path, share.folder)).map((share) => share.with),
  );
  const summaryParts = [
    formatCount(listing.files, "file"),
    listing.size > 0 && formatBytes(listing.size),
    recipientNames.size > 0 && `Shared with ${[...recipientNames].join(", ")}`,
  ];
  const description = details.description || listing.description;
  return [description && h("p", { dir: "auto" }, description), h("p.muted", summaryParts.filter(Boolean).join(" · "))];
}

export function renderBrowsePage(container, { path }, signal) {
  const actions = h(".row");
  const summaryElement = h(".directory-summary");
  const filterSelects = h(".row");
  const entries = h("div");
  const applyFilter = (changes) => navigateTo(buildHashWithParams(changes), { replace: true });
  let debounceTimer;
  const handleInput = () => {
    clearTimeout(debounceTimer);
    debounceTimer = setTimeout(() => {
      if (!signal.aborted) applyFilter({ name: nameInput.value.trim() });
    }, DEBOUNCE_MS);
  };
  const handleKeyDown = (event) => {
    if (["ArrowDown", "Enter"].includes(event.key)) {
      event.preventDefault();
      entries.querySelector("tbody tr")?.focus();
    }
  };
  const nameInput = h("input", {
    type: "search",
    value: getCurrentRoute().params.name,
    placeholder: "Filter by name",
    "aria-label": "Filter by name",
    oninput: handleInput,
    onkeydown: handleKeyDown,
  });
  const filters = h(
    ".row.wrap",
    { hidden: true },
    h("label.with-icon", createIcon("search"), nameInput),
    filterSelects,
  );
  container.append(h("header.row.wrap", createBreadcrumbs(path), actions), summaryElement, filters, entries);
  container.dataset.hint = `Drop to upload to ${getBaseName(path)}`;
  registerDropTarget(container, path, { acceptsRows: false });
  container.parentNode.addEventListener(
    "keydown",
    (event) => {
      if (event.key === "Backspace" && !isFormFieldEvent(event)) navigateTo(buildHash("browse", getParentPath(path)));
    },
    { signal },
  );

  /** `listingPromise` is an optional pending `ls` request to reuse: every page includes the directory's totals. */
  async function loadDirectoryInfo(listingPromise) {
    const [details, listing, shares] = await Promise.all([
      postJson("details", { path }, { signal }),
      listingPromise ?? postJson("ls", { path, limit: 1 }, { signal }),
      fetchShares(path, signal),
    ]);
    if (details.kind === "file" && !listing.files) {
      navigateTo(buildHash("browse", getParentPath(details.path), { open: details.path }), { replace: true });
    }
    const { type, days } = getCurrentRoute().params;
    const typeChoices = Object.entries(listing.types)
      .filter(([fileType]) => fileType)
      .map(([fileType, fileCount]) => [fileType, `${fileType.toUpperCase()} (${formatNumber(fileCount)})`]);
    setChildren(actions, renderDirectoryActions(details, listing));
    setChildren(summaryElement, renderSummary(details, listing, shares));
    setChildren(
      filterSelects,
      createSelect("Type", [["", "Any type"], ...typeChoices], type, (value) => applyFilter({ type: value })),
      createSelect("Modified", AGE_CHOICES, days, (value) => applyFilter({ days: value })),
    );
    filters.hidden = !listing.files;
    return { details, shares };
  }

  function renderEmptyListing(details, isFiltered) {
    const clearFilters = () => {
      nameInput.value = "";
      for (const dropdown of filterSelects.querySelectorAll("select")) dropdown.value = "";
      applyFilter({ name: null, type: null, days: null });
    };
    if (isFiltered) {
      return createEmptyState(
        "search",
        "No files match",
        "Filters apply to this folder and its subfolders.",
        createButton("Clear filters", null, clearFilters),
      );
    }
    if (!details.can_write) {
      return createEmptyState("folder", "Nothing here yet", "Files appear once they are added, or shared with you.");
    }
    return createEmptyState(
      "upload",
      "This folder is empty",
      "Drop files or folders here. They are searchable within seconds.",
      createButton("Write a note", "text", () => createNote(details)),
    );
  }

  async function renderListing() {
    const { params } = getCurrentRoute();
    const order = {
      sort: Object.hasOwn(COMPARATORS, params.sort) ? params.sort : "name",
      reverse: Boolean(params.reverse),
    };
    const isFiltered = Boolean(params.name || params.type || params.days);
    const since = params.days > 0 ? new Date(Date.now() - params.days * 86_400_000).toJSON() : null;
    const fetchPage = (cursor) =>
      isFiltered
        ? postJson(
            "find",
            { name: params.name ?? "*", folder: path, type: params.type, since, limit: PAGE_SIZE, cursor },
            { signal },
          )
        : postJson("ls", { path, ...order, limit: PAGE_SIZE, cursor }, { signal });
    const firstPagePromise = fetchPage();
    directoryInfoPromise ??= loadDirectoryInfo(isFiltered ? null : firstPagePromise).catch((error) => {
      directoryInfoPromise = null;
      throw error;
    });
    const [{ details, shares }, listing] = await Promise.all([directoryInfoPromise, firstPagePromise]);
    if (!listing.items.length) return renderEmptyListing(details, isFiltered);
    // The find route has no sort parameter, so matches can be sorted only if they fit on one page.
    if (isFiltered && !listing.next) {
      listing.items.sort((a, b) => COMPARATORS[order.sort](a, b) * (order.reverse ? -1 : 1));
    }
    const renderRows = (items) => items.map((entry) => renderEntryRow(entry, path, shares));
    const table = createListingTable(renderRows(listing.items), isFiltered && listing.next ? null : order);
    return [
      table,
      createShowMoreButton(listing, fetchPage, (items) => table.querySelector("tbody").append(...renderRows(items))),
    ];
  }

  let directoryInfoPromise = null;
  async function refreshListing() {
    const { path: focusedPath, sort } = document.activeElement.dataset;
    await loadRegion(entries, renderListing);
    highlightOpenDocument();
    if (signal.aborted || ![document.body, container.parentNode].includes(document.activeElement)) return;
    const rows = [...entries.querySelectorAll("tbody tr")];
    const focusTarget =
      entries.querySelector(`[data-sort="${sort}"]`) ?? rows.find((row) => row.dataset.path === focusedPath) ?? rows[0];
    focusTarget?.focus({ preventScroll: true });
  }
  apiEvents.addEventListener(
    "changed",
    () => {
      directoryInfoPromise = null;
      refreshListing();
    },
    { signal },
  );
  refreshListing();
  return { title: getBaseName(path), update: () => refreshListing() };
}
