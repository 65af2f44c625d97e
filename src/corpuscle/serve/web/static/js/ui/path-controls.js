// Links to documents, and the directory path input.

import { postJson } from "../api.js";
import { h, setChildren } from "../dom.js";
import { getBaseName, getParentPath } from "../format.js";
import { buildDocumentHash, getCurrentRoute, navigateTo } from "../router.js";
import { createFileIcon } from "./icons.js";

/** Makes `link` open `path` in the document panel, beside whichever page is current when the link is followed. */
export function bindDocumentLink(link, path, position = {}) {
  const updateHref = () => link.setAttribute("href", buildDocumentHash(path, position));
  for (const eventName of ["pointerdown", "focus"]) link.addEventListener(eventName, updateHref);
  link.addEventListener("click", (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    navigateTo(buildDocumentHash(path, position));
  });
  updateHref();
  return link;
}

export const createDocumentLink = (path, position) =>
  bindDocumentLink(
    h("a.document-link", { title: path }, createFileIcon(path), h("bdi", getBaseName(path))),
    path,
    position,
  );

export const createPathLabel = (path, position) =>
  h(".path-label", createDocumentLink(path, position), h("small", getParentPath(path)));

let datalistCount = 0;

/** Creates a directory path input that suggests subdirectories. Returns [input, datalist]. */
export function createDirectoryInput(value, options = {}) {
  datalistCount += 1;
  const suggestions = h("datalist", { id: `directories-${datalistCount}` });
  const input = h("input", {
    value,
    list: suggestions.id,
    placeholder: "All files",
    spellcheck: "false",
    autocomplete: "off",
    ...options,
  });
  let listedDirectory;
  const updateSuggestions = async () => {
    const directory = getParentPath(input.value.startsWith("/") ? input.value : `/${input.value}`);
    if (directory === listedDirectory) return;
    listedDirectory = directory;
    // An incomplete path may not exist.
    const { items } = await postJson("ls", { path: directory }).catch(() => ({ items: [] }));
    if (directory === listedDirectory) {
      setChildren(
        suggestions,
        items.filter((item) => item.kind === "folder").map((item) => h("option", { value: item.path })),
      );
    }
  };
  for (const eventName of ["focus", "input"]) input.addEventListener(eventName, updateSuggestions);
  return [input, suggestions];
}

/** Highlights the table row or search result of the open document. */
export function highlightOpenDocument() {
  const { open: openPath } = getCurrentRoute().params;
  for (const element of document.querySelectorAll("main :is(tr, a.title)[data-path]")) {
    element.classList.toggle("open", element.dataset.path === openPath);
  }
}
