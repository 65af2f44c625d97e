// The context menu actions for a file or directory.

import { downloadFile, postJson } from "../api.js";
import { showTagDialog } from "../document/tags.js";
import { getBaseName } from "../format.js";
import { buildDocumentHash, buildHash, navigateTo } from "../router.js";
import { session } from "../session.js";
import { openMenu } from "../ui/menu.js";
import { showToast } from "../ui/toast.js";
import { editNote, isNote } from "./editor.js";
import { showDeleteDialog, showDescribeDialog, showMoveDialog, showRenameDialog } from "./file-operations.js";
import { showShareDialog } from "./sharing.js";

export const downloadOriginal = (path, snapshot) =>
  downloadFile("download", { body: { path, snapshot } }, getBaseName(path));

async function copyLink(hash) {
  if (!navigator.clipboard) {
    throw new Error("The browser allows copying only over HTTPS. Copy the address bar instead.");
  }
  await navigator.clipboard.writeText(new URL(hash, location.href));
  showToast("Link copied");
}

/** Returns the groups of actions that the current user may perform on `entry`. */
export async function getEntryActions(entry) {
  const { path, kind, files: fileCount } = entry;
  const details = await postJson("details", { path });
  const isFile = kind === "file";
  const isWritable = details.can_write;
  const isMovable = isWritable && path !== "/" && path !== session.user.home;
  const createNavigationHandler = (page) => () => navigateTo(buildHash(page, "/", { in: path }));
  return [
    [
      isFile && { text: "Open", icon: "text", run: () => navigateTo(buildDocumentHash(path)) },
      (!isFile || fileCount > 0) && {
        text: isFile ? "Open as a folder" : "Open",
        icon: "folder",
        run: () => navigateTo(buildHash("browse", path)),
      },
      isFile && details.has_original && { text: "Download", icon: "download", run: () => downloadOriginal(path) },
      { text: "Copy link", icon: "link", run: () => copyLink(buildHash("browse", path)) },
    ],
    [
      { text: "Search here", icon: "search", run: createNavigationHandler("search") },
      { text: "Ask a question", icon: "ask", run: createNavigationHandler("ask") },
      !isFile && { text: "Start a review", icon: "scan", run: createNavigationHandler("reviews") },
    ],
    [
      !isFile && details.can_share && { text: "Share…", icon: "people", run: () => showShareDialog(path) },
      { text: "Tag…", icon: "tag", run: () => showTagDialog([path], `“${getBaseName(path)}”`) },
      isWritable && isFile && isNote(path) && { text: "Edit…", icon: "edit", run: () => editNote(path) },
      isWritable &&
        !isFile &&
        path !== "/" && { text: "Describe…", icon: "info", run: () => showDescribeDialog(details) },
      isMovable && { text: "Rename…", icon: "edit", key: "F2", run: () => showRenameDialog(path) },
      isMovable && { text: "Move…", icon: "move", run: () => showMoveDialog(path) },
    ],
    [
      isMovable && {
        text: "Delete…",
        icon: "trash",
        key: "Delete",
        danger: true,
        run: () => showDeleteDialog(entry, details.version),
      },
    ],
  ];
}

export const showActionsMenu = (event, entry) => openMenu(event, getEntryActions(entry));
