// The side panel that displays the open document.

import { apiEvents, postJson } from "../api.js";
import { editNote, isNote } from "../browse/editor.js";
import { downloadOriginal, showActionsMenu } from "../browse/entry-actions.js";
import { h, setChildren } from "../dom.js";
import { capitalizeSentence, formatLabel, formatNumber, getBaseName, getParentPath } from "../format.js";
import { buildDocumentHash, buildHash, buildHashWithoutDocument, buildHashWithParams, navigateTo } from "../router.js";
import { createIconButton, createSegmentedControl } from "../ui/controls.js";
import { createFileIcon } from "../ui/icons.js";
import { bindDocumentLink, highlightOpenDocument } from "../ui/path-controls.js";
import { createEmptyState, createNotice, loadRegion } from "../ui/states.js";
import { withErrorToast } from "../ui/toast.js";
import { renderDetails, renderReferences } from "./metadata.js";
import { renderTagChips } from "./tags.js";
import { loadViewer, parsePositiveInteger } from "./viewer.js";

const TABS = { "": "Document", text: "Text", references: "References", details: "Details" };

function createTabBar(selectedTab) {
  const tabEntries = Object.entries(TABS);
  const tabBar = createSegmentedControl("Document views", tabEntries, selectedTab, (tab) =>
    buildHashWithParams({ tab }),
  );
  // The hash is rebuilt on click, because the main page may have changed it since the links were created.
  tabEntries.forEach(([tab], index) =>
    tabBar.children[index].addEventListener("click", (event) => {
      event.preventDefault();
      navigateTo(buildHashWithParams({ tab }), { replace: true });
    }),
  );
  return tabBar;
}

function createPageInput(path, pageCount, { page, snapshot, tab }) {
  const limits = { type: "number", min: 1, max: pageCount, required: true };
  const input = h("input.page-input", { ...limits, value: page, placeholder: "Page", "aria-label": "Go to page" });
  const handleSubmit = (event) => {
    event.preventDefault();
    navigateTo(buildDocumentHash(path, { page: input.value, snapshot, tab }));
  };
  return h("form.row", { onsubmit: handleSubmit }, input, h("span.muted", `of ${formatNumber(pageCount)}`));
}

function createFileButtons({ path, can_write: isWritable, has_original: hasOriginal }) {
  return [
    isWritable && isNote(path) && createIconButton("Edit", "edit", () => editNote(path)),
    hasOriginal && createIconButton("Download the original", "download", () => downloadOriginal(path)),
    createIconButton("Document actions", "more", (event) => showActionsMenu(event, { path, kind: "file" })),
  ];
}

function renderStatusNotices({ path, status, reason, line_count: lineCount }, snapshot) {
  const title = ["ok", "empty"].includes(status)
    ? "This file contains no text"
    : `Not readable: ${formatLabel(status).toLowerCase()}`;
  return [
    snapshot &&
      createNotice([
        `This is the version at snapshot ${snapshot}. `,
        bindDocumentLink(h("a", "Show the latest version"), path),
      ]),
    lineCount
      ? status !== "ok" && createNotice(`Part of this file could not be read: ${reason}`, "warning")
      : createEmptyState("warning", title, capitalizeSentence(reason ?? "")),
  ];
}

export function createDocumentPanel() {
  const element = h("aside.panel", { "aria-label": "Document", hidden: true });
  let params = {};
  let renderedKey = null;
  let abortController = new AbortController();
  let previouslyFocused = null;

  async function renderDocument() {
    abortController.abort();
    abortController = new AbortController();
    const { signal } = abortController;
    const position = params;
    const { open: path, tab = "" } = params;
    const snapshot = parsePositiveInteger(params.snapshot);
    const buttons = h(".row");
    const tabs = h(".row", createTabBar(tab));
    const pager = h(".row");
    const tags = h(".row.wrap");
    const body = h(".body", { tabindex: 0, role: "region", "aria-label": getBaseName(path) });
    const directoryLink = h(
      "a.subtle-link",
      { href: buildHash("browse", getParentPath(path), { open: path }), title: "Show in folder" },
      getParentPath(path),
    );
    const widthButton = createIconButton("Toggle panel width", "expand", () =>
      navigateTo(buildHashWithParams({ wide: params.wide ? null : 1 }), { replace: true }),
    );
    const closeButton = createIconButton("Close the document", "close", () => navigateTo(buildHashWithoutDocument()));
    const header = h(
      "header.row",
      createFileIcon(path),
      h(".grow", h("h2", h("bdi", getBaseName(path))), directoryLink),
      buttons,
      widthButton,
      closeButton,
    );
    setChildren(element, header, h(".row.wrap.tabs", tabs, pager, tags), body);
    // Focus remains in a file or result list, so that the arrow keys move to the next file.
    if (!document.activeElement.closest("tbody, .results")?.offsetParent) body.focus();

    const fetchMetadata = (includeBriefing) =>
      postJson("read", { path, snapshot, max_chars: 1, briefing: includeBriefing }, { signal });
    const refreshTags = withErrorToast(async () => setChildren(tags, await renderTagChips(path, signal)));
    let readResult;
    let viewer;
    // Re-render only if `content_id` changed, so that other changes preserve the scroll position.
    const handleChange = async () => {
      const latestResult = await fetchMetadata(false).catch(() => null);
      if (signal.aborted) return;
      const isUnchanged = viewer && latestResult?.content_id === readResult.content_id;
      return isUnchanged ? refreshTags() : renderDocument();
    };
    if (!snapshot) apiEvents.addEventListener("changed", handleChange, { signal });

    await loadRegion(body, async () => {
      const isTextTab = tab !== "references" && tab !== "details";
      // Text tabs omit the briefing here, because it requires the reference graph of the whole corpus.
      const contentPromise = Promise.all([
        fetchMetadata(!isTextTab),
        isTextTab && loadViewer(path, position, tab === "text", signal),
      ]);
      contentPromise.catch(() => {}); // awaited below, unless `path` is a directory
      const fileDetails = !snapshot && (await postJson("details", { path }, { signal }));
      // A link can target a directory.
      if (fileDetails.kind === "folder") return navigateTo(buildHash("browse", path), { replace: true });
      setChildren(
        buttons,
        fileDetails
          ? createFileButtons(fileDetails)
          : createIconButton("Download this version", "download", () => downloadOriginal(path, snapshot)),
      );
      if (fileDetails) refreshTags();
      [readResult, viewer] = await contentPromise;
      const showReferenceCount = withErrorToast(async () => {
        const { reference_count: outgoingCount, backlink_count: incomingCount } = isTextTab
          ? await fetchMetadata(true)
          : readResult;
        const referencesTab = tabs.querySelectorAll("a")[Object.keys(TABS).indexOf("references")];
        if (outgoingCount + incomingCount > 0) {
          referencesTab.append(h("span.count", formatNumber(outgoingCount + incomingCount)));
        }
      });
      showReferenceCount();
      setChildren(pager, viewer && readResult.page_count > 1 && createPageInput(path, readResult.page_count, position));
      if (viewer) return [renderStatusNotices(readResult, snapshot), readResult.line_count > 0 && viewer.content];
      if (tab === "references") return renderReferences(path, snapshot, signal);
      if (!fileDetails.version) return renderDetails(readResult, []);
      const revisions = await postJson("history", { path }, { signal });
      return renderDetails(readResult, revisions.items);
    });
    if (viewer) viewer.scrollToPosition();
  }

  function updatePanel(routeParams) {
    params = routeParams;
    const { open: openPath, page, line, section, quote, words, snapshot, tab } = params;
    const requestedKey = openPath && JSON.stringify([openPath, page, line, section, quote, words, snapshot, tab]);
    const hadFocus = element.contains(document.activeElement);
    if (openPath && !hadFocus) previouslyFocused = document.activeElement;
    element.classList.toggle("wide", Boolean(openPath && params.wide));
    element.hidden = !openPath;
    highlightOpenDocument();
    if (openPath) document.title = `${getBaseName(openPath)} – Corpuscle`;
    if (requestedKey === renderedKey) return;
    renderedKey = requestedKey;
    if (openPath) return renderDocument();
    abortController.abort();
    setChildren(element);
    if (!hadFocus) return;
    const focusTarget = previouslyFocused?.isConnected ? previouslyFocused : document.querySelector("main");
    focusTarget.focus();
  }

  return { element, updatePanel };
}
