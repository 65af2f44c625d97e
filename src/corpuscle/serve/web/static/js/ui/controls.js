// Shared buttons, form fields, badges and tables.

import { h } from "../dom.js";
import { formatLabel } from "../format.js";
import { createIcon } from "./icons.js";
import { withErrorToast } from "./toast.js";

const STATUSES_BY_VARIANT = {
  success: ["ok", "answered", "relevant", "done"],
  warning: ["partial", "maybe", "conflicting", "unsupported", "out_of_budget", "encrypted", "too_large", "ambiguous"],
  error: ["corrupt", "failed", "error", "unreadable", "missing"],
  pending: ["running", "queued"],
};

export function createBadge(status, title) {
  const variant = Object.keys(STATUSES_BY_VARIANT).find((name) => STATUSES_BY_VARIANT[name].includes(status)) ?? "";
  return h(`span.badge.${variant}`, { title }, status === "ok" ? "Readable" : formatLabel(status));
}

export const createButton = (text, iconName, onClick, classes = "") =>
  h(
    `button.button.${classes}`,
    { type: "button", onclick: withErrorToast(onClick) },
    iconName && createIcon(iconName),
    h("span", text),
  );

export const createIconButton = (text, iconName, onClick) =>
  h(
    "button.icon-button",
    { type: "button", title: text, "aria-label": text, onclick: withErrorToast(onClick) },
    createIcon(iconName),
  );

export const createField = (text, control, hint) =>
  h(".field", h("label", h("span", text), control), hint && h("small", hint));

export const createCheckbox = (text, options) =>
  h("label.checkbox", h("input", { type: "checkbox", ...options }), text);

/** `choices` are [value, text] pairs. */
export function createSelect(name, choices, selectedValue, onChange = () => {}) {
  const options = choices.map(([value, text]) =>
    h("option", { value, selected: value === (selectedValue ?? "") }, text),
  );
  return h("select", { "aria-label": name, onchange: (event) => onChange(event.target.value) }, options);
}

/** Creates a row of links, marking `selectedValue` as current. `choices` are [value, content] pairs. */
export function createSegmentedControl(name, choices, selectedValue, getHref) {
  const links = choices.map(([value, text]) =>
    h("a", { href: getHref(value), "aria-current": value === selectedValue }, text),
  );
  return h("nav.segmented-control", { "aria-label": name }, links);
}

export const createStatistic = (value, text) => h(".stat", h("strong", value), h("span", text));

export function createTable(name, headings, rows) {
  const head = h(
    "thead",
    h(
      "tr",
      headings.map((heading) => h("th", { scope: "col" }, heading)),
    ),
  );
  return h(".scroll-container", h("table.table", { "aria-label": name }, head, h("tbody", rows)));
}
