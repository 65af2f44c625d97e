// The search page: ranked, exact text, regular expression, Boolean and file name search.

import { postJson } from "../api.js";
import { enableArrowNavigation, h } from "../dom.js";
import { collapseWhitespace, formatBytes, formatCount, formatDate, getBaseName, getParentPath } from "../format.js";
import { buildHash, navigateTo } from "../router.js";
import { createSegmentedControl, createSelect } from "../ui/controls.js";
import { createFileIcon, createIcon } from "../ui/icons.js";
import { bindDocumentLink, createDirectoryInput } from "../ui/path-controls.js";
import { createEmptyState, createShowMoreButton, loadRegion, renderNotes } from "../ui/states.js";

const MODES = [
  ["", "Best match"],
  ["keyword", "Keywords"],
  ["exact", "Exact text"],
  ["regex", "Pattern"],
  ["terms", "Boolean"],
  ["names", "File names"],
];
const TYPES = [
  ["", "Any type"],
  ["pdf", "PDF"],
  ["doc,docx,odt,rtf", "Word"],
  ["xls,xlsx,ods,csv", "Spreadsheets"],
  ["ppt,pptx,odp", "Slides"],
  ["eml,msg", "Mail"],
  ["md,txt,html", "Notes and pages"],
];
const PAGE_SIZE = 20;
const MAX_RANKED_RESULTS = 1000;

/** Wraps `spans` in <mark>. Their offsets are code points, whereas JavaScript strings index UTF-16 code units. */
function highlightSpans(text, spans) {
  const characters = [...text];
  const sliceText = (start, end) => characters.slice(start, end).join("");
  const pieces = spans.map(([start, end], index) => [
    sliceText(spans[index - 1]?.[1] ?? 0, start),
    h("mark", sliceText(start, end)),
  ]);
  return [pieces, sliceText(spans.at(-1)?.[1] ?? 0)];
}

function renderHit({ path, title }, position, metadata, ...content) {
  const heading = bindDocumentLink(
    h("a.title", { "data-path": path }, createFileIcon(path), h("bdi", title || getBaseName(path))),
    path,
    position,
  );
  const pathLink = h(
    "a.subtle-link",
    { href: buildHash("browse", getParentPath(path), { open: path }), tabindex: -1 },
    path,
  );
  return h(
    "li.hit",
    heading,
    h(
      ".muted",
      pathLink,
      metadata.filter(Boolean).map((text) => ` · ${text}`),
    ),
    content,
  );
}

const TABLE_DELIMITER_ROW = /(?<=\| )(\| :?-{3,}:? )+\| (?=\|)/g;

function renderRankedHit(item) {
  const snippet = h("p", { dir: "auto" }, highlightSpans(item.snippet, item.highlights));
  for (const node of snippet.childNodes) {
    if (node instanceof Text) node.data = node.data.replace(TABLE_DELIMITER_ROW, "");
  }
  const highlightedWords = [...snippet.querySelectorAll("mark")].map((mark) => mark.textContent.toLowerCase());
  const words = [...new Set(highlightedWords)].join(" ");
  const metadata = [
    `page ${item.page}`,
    item.copies.length > 0 && `also at ${formatCount(item.copies.length, "other path")}`,
  ];
  return renderHit(item, { line: item.line, words }, metadata, snippet);
}

function renderGrepHit(item, query, fixed) {
  const getMatchPosition = ({ line }) => ({ line, quote: fixed && query.replace(/\W/g, "").length > 3 ? query : null });
  const renderLine = (match) => {
    const text = collapseWhitespace(match.text);
    const pieces = fixed ? text.split(new RegExp(`(${query.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")})`, "i")) : [text];
    const highlightedPieces = pieces.map((piece, index) => (index % 2 ? h("mark", piece) : piece));
    return bindDocumentLink(
      h("a.line", h("span.muted", `p. ${match.page}`), h("span", highlightedPieces)),
      item.path,
      getMatchPosition(match),
    );
  };
  return renderHit(
    item,
    getMatchPosition(item.matches[0] ?? {}),
    [formatCount(item.match_count, "matching line")],
    item.matches.map(renderLine),
  );
}

/** Returns [fetchPage, renderItem] for the search mode. */
function createSearcher({ q: query, mode, in: directory, type }, signal) {
  const callTool = (tool, body) => postJson(tool, { folder: directory, type, ...body }, { signal });
  if (mode === "names") {
    return [
      (cursor) => callTool("find", { name: query, limit: PAGE_SIZE, cursor }),
      (item) => renderHit(item, {}, [formatBytes(item.size), formatDate(item.modified)]),
    ];
  }
  if (mode === "terms") {
    return [(cursor) => callTool("match", { query, limit: PAGE_SIZE, cursor }), (item) => renderHit(item, {}, [])];
  }
  if (mode === "exact" || mode === "regex") {
    const fixed = mode === "exact";
    const fetchPage = (cursor) =>
      callTool("grep", { pattern: query, fixed, ignore_case: true, max_count: 3, limit: PAGE_SIZE, cursor });
    return [fetchPage, (item) => renderGrepHit(item, query, fixed)];
  }
  const seenPaths = new Set(); // ranked search has no cursor: each page doubles `top` and omits the paths already seen
  const fetchPage = async (cursor) => {
    const top = cursor ?? PAGE_SIZE;
    const result = await callTool("search", { query, top, mode: mode === "keyword" ? mode : null });
    const items = [];
    for (const item of result.items) {
      if (!seenPaths.has(item.path)) items.push(item);
      seenPaths.add(item.path);
    }
    const next = result.items.length === top && top < MAX_RANKED_RESULTS ? Math.min(2 * top, MAX_RANKED_RESULTS) : null;
    return { ...result, items, next, total: next ? null : seenPaths.size };
  };
  return [fetchPage, renderRankedHit];
}

export function renderSearchPage(container, { params }, signal) {
  const { q: query = "", mode = "", in: directory, type } = params;
  const buildSearchHash = (changes) => buildHash("search", "/", { q: query, mode, in: directory, type, ...changes });
  const getInputValues = () => ({ q: input.value.trim(), in: directoryInput.value.trim() });
  const input = h("input", {
    type: "search",
    value: query,
    placeholder: "Search every document",
    "aria-label": "Search",
    maxlength: 10_000,
  });
  const [directoryInput, suggestions] = createDirectoryInput(directory, { "aria-label": "In folder" });
  const results = enableArrowNavigation(h(".results"), "a.title");
  const handleSubmit = (event) => {
    event.preventDefault();
    navigateTo(buildSearchHash(getInputValues()));
  };
  input.addEventListener("keydown", (event) => {
    if (event.key === "ArrowDown") {
      event.preventDefault();
      results.querySelector("a.title")?.focus();
    }
  });
  const modeControl = createSegmentedControl("Search mode", MODES, mode, (value) => buildSearchHash({ mode: value }));
  input.addEventListener("input", () => {
    for (const [index, link] of [...modeControl.children].entries()) {
      link.href = buildSearchHash({ ...getInputValues(), mode: MODES[index][0] });
    }
  });
  const form = h(
    "form.stack",
    { role: "search", onsubmit: handleSubmit },
    h(".search-box", createIcon("search"), input, h("button.button.primary", "Search")),
    h(
      ".row.wrap",
      modeControl,
      h(".grow"),
      h("label.with-icon", createIcon("folder"), directoryInput, suggestions),
      createSelect("Type", TYPES, type, (value) => navigateTo(buildSearchHash({ ...getInputValues(), type: value }))),
    ),
  );
  container.append(h(".column", h("h1.visually-hidden", "Search"), form, results));
  input.focus();
  input.setSelectionRange(query.length, query.length);

  if (!query.trim()) {
    results.append(
      createEmptyState(
        "search",
        "Search your documents",
        "Best match ranks by words and by meaning. Exact text and Pattern find every line that matches. Boolean supports AND, OR, NOT and w/5.",
      ),
    );
    return { title: "Search" };
  }
  loadRegion(results, async () => {
    const [fetchPage, renderItem] = createSearcher(params, signal);
    const listing = await fetchPage();
    const askLink = h(
      "a.button",
      { href: buildHash("ask", "/", { q: query, in: directory }) },
      createIcon("ask"),
      "Ask this as a question",
    );
    if (!listing.items.length) {
      const clearFiltersLink =
        (directory || type) && h("a.button", { href: buildSearchHash({ in: null, type: null }) }, "Search everything");
      return [
        renderNotes(listing),
        createEmptyState(
          "search",
          "No results",
          `Nothing matches “${query}”${directory ? ` in ${directory}` : ""}.`,
          clearFiltersLink,
          askLink,
        ),
      ];
    }
    const list = h("ol", { "aria-label": "Results" }, listing.items.map(renderItem));
    const summary = h(
      "p.muted",
      { role: "status" },
      listing.total === null ? "Top results" : formatCount(listing.total, "document"),
    );
    askLink.classList.add("ghost");
    return [
      h(".row", summary, h(".grow"), askLink),
      renderNotes(listing),
      list,
      createShowMoreButton(listing, fetchPage, (items) => list.append(...items.map(renderItem))),
    ];
  });
  return { title: `${query} – Search` };
}
