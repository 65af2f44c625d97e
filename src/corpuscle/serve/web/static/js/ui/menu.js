// A context menu with mouse and keyboard support.

import { enableArrowNavigation, h } from "../dom.js";
import { createIcon } from "./icons.js";
import { withErrorToast } from "./toast.js";

const VIEWPORT_MARGIN_PX = 8;
let closePreviousMenu = () => {};

/** Opens a menu. `groupsPromise` resolves to lists of {text, icon, run, key, danger}; falsy items are omitted. */
export async function openMenu(event, groupsPromise) {
  event.preventDefault();
  event.stopPropagation();
  const anchorRect = event.currentTarget.getBoundingClientRect();
  const groups = await groupsPromise;
  closePreviousMenu();
  const previouslyFocused = document.activeElement;
  const listenerAbortController = new AbortController();
  const closeMenu = () => {
    if (listenerAbortController.signal.aborted) return;
    listenerAbortController.abort();
    menu.remove();
    previouslyFocused.focus({ preventScroll: true });
  };
  const createMenuItem = ({ text, icon: iconName, run, key, danger }) => {
    const handleClick = withErrorToast(() => {
      closeMenu();
      return run();
    });
    return h(
      danger ? "button.danger" : "button",
      { role: "menuitem", onclick: handleClick },
      createIcon(iconName),
      text,
      key && h("kbd", { "aria-hidden": true }, key),
    );
  };
  const visibleGroups = groups.map((group) => group.filter(Boolean)).filter((group) => group.length);
  const menu = enableArrowNavigation(
    h(
      ".menu",
      { role: "menu" },
      visibleGroups.map((group) => h("div", { role: "group" }, group.map(createMenuItem))),
    ),
    "button",
  );
  menu.addEventListener("keydown", (keyEvent) => {
    keyEvent.stopPropagation();
    if (keyEvent.key === "Escape" || keyEvent.key === "Tab") {
      keyEvent.preventDefault();
      closeMenu();
    }
  });
  addEventListener(
    "pointerdown",
    ({ target }) => {
      if (!menu.contains(target)) closeMenu();
    },
    { signal: listenerAbortController.signal },
  );
  addEventListener("hashchange", closeMenu, { signal: listenerAbortController.signal });
  closePreviousMenu = closeMenu;
  document.body.append(menu);

  const isRightClick = event.type === "contextmenu" && event.button === 2;
  const left = isRightClick ? event.clientX : anchorRect.right - menu.offsetWidth;
  const top = isRightClick ? event.clientY : anchorRect.bottom + 4;
  const maxLeft = innerWidth - menu.offsetWidth - VIEWPORT_MARGIN_PX;
  const maxTop = innerHeight - menu.offsetHeight - VIEWPORT_MARGIN_PX;
  menu.style.left = `${Math.max(VIEWPORT_MARGIN_PX, Math.min(left, maxLeft))}px`;
  menu.style.top = `${Math.max(VIEWPORT_MARGIN_PX, Math.min(top, maxTop))}px`;
  menu.querySelector("button").focus();
}
