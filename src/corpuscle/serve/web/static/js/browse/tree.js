// The directory tree. A directory's children are fetched when it is first expanded.

import { apiEvents, postJson } from "../api.js";
import { enableRovingTabIndex, h, setChildren } from "../dom.js";
import { getBaseName, getParentPath, listPathPrefixes } from "../format.js";
import { buildHash } from "../router.js";
import { session } from "../session.js";
import { createIcon } from "../ui/icons.js";
import { withErrorToast } from "../ui/toast.js";
import { registerDropTarget } from "./drag-and-drop.js";
import { createSharedIndicator, fetchShares } from "./sharing.js";

const MAX_CHILDREN = 200;

export function createDirectoryTree() {
  const element = enableRovingTabIndex(h("ul.tree", { role: "tree", "aria-label": "Folders" }), "a");
  const expandedPaths = new Set(listPathPrefixes(getParentPath(session.user.home ?? "/")));
  const childrenByPath = new Map();
  let selectedPath = null;
  let shares = [];
  let requestsByPath = new Map();

  async function fetchChildren(path) {
    const listing = await postJson("ls", { path, limit: MAX_CHILDREN }).catch((error) => {
      if (error.status !== 404) throw error;
      return { items: [] };
    });
    const directories = listing.items.filter((item) => item.kind === "folder").map((item) => item.path);
    childrenByPath.set(path, { directories, isTruncated: directories.length === MAX_CHILDREN && listing.next });
  }

  const updateTree = withErrorToast(async () => {
    for (const path of expandedPaths) {
      if (requestsByPath.has(path)) continue;
      const request = fetchChildren(path).catch((error) => {
        requestsByPath.delete(path); // retry on the next update
        throw error;
      });
      requestsByPath.set(path, request);
    }
    await Promise.all(requestsByPath.values());
    const focusedPath = element.contains(document.activeElement) && document.activeElement.dataset.path;
    setChildren(element, renderChildren("/"));
    const links = [...element.querySelectorAll("a")];
    const tabStop = links.find((link) => link.dataset.path === (focusedPath || selectedPath)) ?? links[0];
    if (tabStop) tabStop.tabIndex = 0;
    if (focusedPath) tabStop?.focus();
  });

  function setExpanded(path, shouldExpand) {
    if (shouldExpand) expandedPaths.add(path);
    else expandedPaths.delete(path);
    updateTree();
  }

  function renderNode(path) {
    const isExpanded = expandedPaths.has(path);
    const isLeaf = childrenByPath.get(path)?.directories.length === 0;
    const handleKeyDown = ({ key }) => {
      if (key === "ArrowRight") setExpanded(path, true);
      if (key === "ArrowLeft" && isExpanded && !isLeaf) setExpanded(path, false);
      else if (key === "ArrowLeft") {
        [...element.querySelectorAll("a")].find((link) => link.dataset.path === getParentPath(path))?.focus();
      }
    };
    const toggleIcon = h(
      "span.tree-toggle",
      {
        onclick: (event) => {
          event.preventDefault();
          setExpanded(path, !isExpanded);
        },
      },
      !isLeaf && createIcon("right"),
    );
    const ariaAttributes = {
      role: "treeitem",
      "aria-expanded": isLeaf ? null : isExpanded,
      "aria-selected": path === selectedPath,
      "aria-label": getBaseName(path),
    };
    const link = h(
      "a",
      {
        ...ariaAttributes,
        href: buildHash("browse", path),
        tabindex: -1,
        title: path,
        "data-path": path,
        onkeydown: handleKeyDown,
      },
      toggleIcon,
      createIcon(path === session.user.home ? "home" : "folder", "file-type-folder"),
      h("bdi", getBaseName(path)),
      createSharedIndicator(shares, path),
    );
    return h(
      "li",
      { role: "none" },
      registerDropTarget(link, path),
      isExpanded && !isLeaf && h("ul", { role: "group" }, renderChildren(path)),
    );
  }

  function renderChildren(path) {
    const { directories = [], isTruncated } = childrenByPath.get(path) ?? {};
    const moreItem =
      isTruncated &&
      h(
        "li",
        { role: "none" },
        h(
          "a.muted",
          { role: "treeitem", tabindex: -1, href: buildHash("browse", path) },
          h("span.tree-toggle"),
          "More…",
        ),
      );
    return [directories.map(renderNode), moreItem];
  }

  const reloadTree = withErrorToast(async () => {
    requestsByPath = new Map();
    for (const path of childrenByPath.keys()) if (!expandedPaths.has(path)) childrenByPath.delete(path);
    [shares] = await Promise.all([fetchShares("/"), updateTree()]);
    await updateTree();
  });
  apiEvents.addEventListener("changed", reloadTree);
  reloadTree();

  function selectPath(path) {
    if (path === selectedPath) return;
    selectedPath = path;
    for (const directory of path ? listPathPrefixes(path) : []) expandedPaths.add(directory);
    updateTree();
  }
  return { element, selectPath };
}
