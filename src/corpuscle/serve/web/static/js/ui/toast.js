// Toast notifications at the bottom of the window.

import { h } from "../dom.js";
import { createIcon } from "./icons.js";

export function showToast(content, { failed = false, seconds = failed ? 12 : 4 } = {}) {
  const dismissButton = h(
    "button.icon-button",
    { "aria-label": "Dismiss", onclick: () => element.remove() },
    createIcon("close"),
  );
  const element = h(
    failed ? ".toast.failed" : ".toast",
    createIcon(failed ? "warning" : "check"),
    h("div", content),
    dismissButton,
  );
  const container = document.getElementById("toasts");
  [...container.children].find((existingToast) => existingToast.textContent === element.textContent)?.remove();
  container.append(element);
  setTimeout(() => element.remove(), seconds * 1000);
}

/** Wraps `action` so that an error it throws is shown in a toast. */
export function withErrorToast(action) {
  return async (...args) => {
    try {
      await action(...args);
    } catch (error) {
      if (error.status === undefined && error.name !== "AbortError") console.error(error);
      if (error.name !== "AbortError" && error.status !== 401) showToast(error.message, { failed: true });
    }
  };
}
