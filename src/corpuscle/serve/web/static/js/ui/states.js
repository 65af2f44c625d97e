// Loading, empty and error states.

import { h, setChildren } from "../dom.js";
import { capitalizeSentence } from "../format.js";
import { createButton } from "./controls.js";
import { createIcon } from "./icons.js";

export const createSpinner = () => h("span.spinner", { role: "img", "aria-label": "Working" });

export const createEmptyState = (iconName, title, text, ...actions) =>
  h(
    ".empty",
    h(".icon-circle", createIcon(iconName)),
    h("h2", title),
    text && h("p", text),
    actions.length > 0 && h(".row", actions),
  );

export const createNotice = (content, variant = "") =>
  h(
    `.notice.${variant}`,
    { role: variant === "error" ? "alert" : null },
    createIcon(variant ? "warning" : "info"),
    h("div", content),
  );

export const renderNotes = (result) => (result.notes ?? []).map((note) => createNotice(capitalizeSentence(note)));

const latestRenderByRegion = new WeakMap();

/** Fills `region` with the result of `renderContent`, or its error. Only the most recent load is displayed. */
export async function loadRegion(region, renderContent) {
  latestRenderByRegion.set(region, renderContent);
  if (!region.hasChildNodes()) setChildren(region, h(".loading", createSpinner()));
  region.setAttribute("aria-busy", "true");
  let content;
  try {
    content = await renderContent();
  } catch (error) {
    if (error.name === "AbortError") return;
    if (error.status === undefined) console.error(error);
    const isClientError = [400, 403, 404, 422].includes(error.status);
    let title = "Something went wrong";
    if (error.status === 404) title = "Not found";
    else if (isClientError) title = "Request rejected";
    content = createEmptyState(
      "warning",
      title,
      error.message,
      ...(isClientError ? [] : [createButton("Try again", "refresh", () => loadRegion(region, renderContent))]),
    );
    content.setAttribute("role", "alert");
  }
  if (latestRenderByRegion.get(region) !== renderContent) return;
  region.removeAttribute("aria-busy");
  setChildren(region, content);
}

/** Creates a button that appends `fetchPage(cursor)` until the last page. Returns null if there is only one page. */
export function createShowMoreButton(listing, fetchPage, appendItems) {
  let cursor = listing.next;
  const moreButton = createButton(
    "Show more",
    null,
    async () => {
      moreButton.disabled = true;
      try {
        const page = await fetchPage(cursor);
        appendItems(page.items);
        cursor = page.next;
        if (!cursor) moreButton.remove();
      } finally {
        moreButton.disabled = false;
      }
    },
    "more",
  );
  return cursor ? moreButton : null;
}
