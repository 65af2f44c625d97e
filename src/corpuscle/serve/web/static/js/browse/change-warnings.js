// Warnings in the response to a change: duplicates, broken links and orphaned documents.

import { h } from "../dom.js";
import { buildHash } from "../router.js";
import { createDocumentLink } from "../ui/path-controls.js";
import { showToast } from "../ui/toast.js";

const joinWithCommas = (items) => items.map((item, index) => [index > 0 && ", ", item]);

export function renderChangeWarnings({ duplicates, broken_links: brokenLinks, orphan, hub }) {
  return [
    duplicates.length > 0 &&
      h(
        "small",
        "The same file is at ",
        joinWithCommas(duplicates.map((path) => h("a", { href: buildHash("browse", path) }, path))),
      ),
    brokenLinks.length > 0 &&
      h("small", "Broken links: ", joinWithCommas(brokenLinks.map(({ path, text }) => h("q", { title: path }, text)))),
    orphan && hub && h("small", "No document links to this one. Consider adding a link in ", createDocumentLink(hub)),
  ].filter(Boolean);
}

export function showChangeToast(message, change) {
  const warnings = renderChangeWarnings(change);
  showToast([message, warnings], warnings.length ? { seconds: 15 } : {});
}
