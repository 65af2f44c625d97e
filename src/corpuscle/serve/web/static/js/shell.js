// The application shell: navigation, directory tree, document panel and global keyboard shortcuts.

import { createDirectoryTree } from "./browse/tree.js";
import { createDocumentPanel } from "./document/panel.js";
import { h, isFormFieldEvent, setChildren } from "./dom.js";
import { renderAskPage } from "./pages/ask.js";
import { renderBrowsePage } from "./pages/browse.js";
import { renderRefreshPage } from "./pages/refresh.js";
import { renderReviewsPage } from "./pages/reviews.js";
import { renderSearchPage } from "./pages/search.js";
import { buildHash, buildHashWithoutDocument, getCurrentRoute, navigateTo } from "./router.js";
import { session, signOut } from "./session.js";
import { createIconButton } from "./ui/controls.js";
import { showDialog } from "./ui/dialog.js";
import { createIcon, LOGO_URL } from "./ui/icons.js";
import { createEmptyState } from "./ui/states.js";

// `render` fills a container and returns { title }. To avoid a re-render on navigation, it may also return
// `update`, which applies new parameters, or `isShowingRoute`, which reports that a route is already displayed.
const PAGES = {
  browse: { text: "Files", iconName: "folder", key: "f", render: renderBrowsePage },
  search: { text: "Search", iconName: "search", key: "/", render: renderSearchPage },
  ask: { text: "Ask", iconName: "ask", key: "a", render: renderAskPage },
  reviews: { text: "Reviews", iconName: "scan", key: "r", render: renderReviewsPage },
  refresh: { text: "Refresh", iconName: "refresh", render: renderRefreshPage },
};

const SHORTCUTS = [
  ...Object.values(PAGES)
    .filter(({ key }) => key)
    .map(({ key, text }) => [key, `Go to ${text}`]),
  ["↑ ↓", "Move through files, folders and results"],
  ["Enter", "Open"],
  ["Backspace", "Go up a folder"],
  ["F2", "Rename"],
  ["Delete", "Delete"],
  ["Shift F10", "Open a file's menu"],
  ["Esc", "Close the document, menu or dialog"],
];

const showShortcutsDialog = () =>
  showDialog({
    title: "Keyboard shortcuts",
    cancelLabel: "Close",
    content: h(
      "dl.shortcuts",
      SHORTCUTS.map(([key, text]) => [h("dd", text), h("dt", h("kbd", key))]),
    ),
  });

function renderNotFoundPage(container) {
  container.append(
    createEmptyState(
      "warning",
      "Page not found",
      "The link may be incomplete.",
      h("a.button", { href: buildHash("browse") }, "Go to your files"),
    ),
  );
  return { title: "Not found" };
}

function handleShortcut(event) {
  if (event.defaultPrevented || event.ctrlKey || event.metaKey || event.altKey || document.querySelector("dialog")) {
    return;
  }
  if (event.key === "Escape" && getCurrentRoute().params.open) return navigateTo(buildHashWithoutDocument());
  if (isFormFieldEvent(event)) return;
  if (event.key === "?") return showShortcutsDialog();
  const pageName = Object.keys(PAGES).find((name) => PAGES[name].key === event.key);
  if (!pageName) return;
  event.preventDefault();
  if (pageName === getCurrentRoute().page && pageName !== "browse") {
    document.querySelector("main :is(input, textarea)")?.focus();
  } else navigateTo(buildHash(pageName));
}

export function renderShell() {
  const navigationLinks = Object.entries(PAGES).map(([pageName, { text, iconName, key }]) =>
    h(
      "a",
      { href: buildHash(pageName), "data-page": pageName },
      createIcon(iconName),
      text,
      key && h("kbd", { "aria-hidden": true }, key),
    ),
  );
  const tree = createDirectoryTree();
  const panel = createDocumentPanel();
  const main = h("main", { tabindex: -1 });
  const { name, admin } = session.user;
  const createBrandLink = () =>
    h("a.brand", { href: buildHash("browse") }, h("img", { src: LOGO_URL, alt: "" }), "Corpuscle");
  const shellElement = h(
    ".shell",
    h("button.button.skip-link", { onclick: () => main.focus() }, "Skip to content"),
    h(
      ".top-bar",
      createIconButton("Menu", "menu", () => shellElement.classList.toggle("sidebar-open")),
      createBrandLink(),
    ),
    h(
      ".sidebar",
      createBrandLink(),
      h("nav.pages", { "aria-label": "Pages" }, navigationLinks),
      h("h2", "Folders"),
      tree.element,
      h(
        "footer",
        h("span.avatar", { "aria-hidden": true }, [...name][0].toUpperCase()),
        h(".grow", h("strong", name), admin && h("small", "Administrator")),
        createIconButton("Keyboard shortcuts", "info", showShortcutsDialog),
        createIconButton("Sign out", "logout", signOut),
      ),
    ),
    main,
    panel.element,
  );

  let activePage = null;
  let renderedHash = null;
  let pageAbortController = new AbortController();
  function renderRoute() {
    const route = getCurrentRoute();
    const pageHash = buildHashWithoutDocument();
    const baseHash = buildHash(route.page, route.path);
    const hasChanged = pageHash !== renderedHash;
    const isSamePath = renderedHash?.split("?")[0] === baseHash;
    const wasUpdated = hasChanged && isSamePath && activePage.update?.(route.params);
    if (hasChanged && !wasUpdated && !activePage?.isShowingRoute?.(route)) {
      pageAbortController.abort();
      pageAbortController = new AbortController();
      const element = h(`.page.${Object.hasOwn(PAGES, route.page) ? route.page : ""}`);
      setChildren(main, element).focus();
      activePage = (PAGES[route.page]?.render ?? renderNotFoundPage)(element, route, pageAbortController.signal);
    }
    renderedHash = pageHash;
    document.title = `${activePage.title} – Corpuscle`;
    shellElement.classList.remove("sidebar-open");
    for (const link of navigationLinks) {
      link.setAttribute("aria-current", link.dataset.page === route.page ? "page" : "false");
    }
    tree.selectPath(route.page === "browse" ? route.path : null);
    panel.updatePanel(route.params);
  }
  addEventListener("hashchange", renderRoute);
  addEventListener("keydown", handleShortcut);
  // By default, the browser navigates to a file that is dropped outside a drop target.
  for (const name of ["dragover", "drop"]) {
    addEventListener(name, (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
  }
  setTimeout(renderRoute); // deferred until the shell is attached to the DOM and can receive focus
  return shellElement;
}
