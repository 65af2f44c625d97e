// DOM helpers. Strings become text nodes, so user input and document text are never parsed as HTML.

const flattenChildren = (children) =>
  children.flat(Infinity).filter((child) => child !== null && child !== undefined && child !== false && child !== "");
const isPlainObject = (value) => value?.constructor === Object;

/** Creates an element, hyperscript style: h("a.button.primary", {href, onclick}, "Open"). Attributes are optional. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag || "div");
  element.classList.add(...classes.filter(Boolean));
  for (const [name, value] of Object.entries(isPlainObject(children[0]) ? children.shift() : {})) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "value") element.value = value ?? "";
    else if (value === null || value === undefined) continue;
    else if (name.startsWith("aria-")) element.setAttribute(name, value);
    else if (value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...flattenChildren(children));
  return element;
}

export function setChildren(element, ...children) {
  element.replaceChildren(...flattenChildren(children));
  return element;
}

export const isFormFieldEvent = (event) => Boolean(event.target.closest?.("input, textarea, select"));

/** Lets the arrow keys, Home and End move the focus among a container's items. */
export function enableArrowNavigation(container, selector) {
  container.addEventListener("keydown", (event) => {
    if (isFormFieldEvent(event) || event.altKey || event.ctrlKey || event.metaKey) return;
    const items = [...container.querySelectorAll(selector)].filter((item) => item.offsetParent);
    const currentIndex = items.findLastIndex((item) => item.contains(event.target));
    const nextIndex = { ArrowDown: currentIndex + 1, ArrowUp: currentIndex - 1, Home: 0, End: items.length - 1 }[
      event.key
    ];
    if (nextIndex === undefined) return;
    event.preventDefault();
    items[nextIndex]?.focus();
  });
  return container;
}

/** Makes the most recently focused item the only Tab stop in `container`, and enables arrow navigation. */
export function enableRovingTabIndex(container, selector) {
  container.addEventListener("focusin", (event) => {
    const item = event.target.closest(selector);
    if (!item) return;
    for (const previousItem of container.querySelectorAll(`${selector}[tabindex="0"]`)) previousItem.tabIndex = -1;
    item.tabIndex = 0;
  });
  return enableArrowNavigation(container, selector);
}
