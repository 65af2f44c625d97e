// Drag and drop onto a directory: local files and directories are uploaded, and listing rows are moved.

import { getParentPath, isWithinDirectory } from "../format.js";
import { withErrorToast } from "../ui/toast.js";
import { showMoveDialog } from "./file-operations.js";
import { uploadFiles } from "./uploads.js";

const ROW_MIME_TYPE = "application/x-corpuscle-path";

/** Returns a [relative path, File] pair for each file in a FileSystemEntry, recursively. */
async function collectFiles(entry) {
  if (entry.isFile) {
    const file = await new Promise((resolve, reject) => entry.file(resolve, reject));
    return [[entry.fullPath.slice(1), file]];
  }
  const reader = entry.createReader();
  const filesByChild = [];
  while (true) {
    const batch = await new Promise((resolve, reject) => reader.readEntries(resolve, reject));
    if (!batch.length) break;
    for (const child of batch) filesByChild.push(await collectFiles(child));
  }
  return filesByChild.flat();
}

async function handleDrop(dataTransfer, directory) {
  const draggedPath = dataTransfer.getData(ROW_MIME_TYPE);
  if (draggedPath) {
    if (isWithinDirectory(directory, draggedPath) || getParentPath(draggedPath) === directory) return;
    return showMoveDialog(draggedPath, directory);
  }
  // The browser clears `dataTransfer` at the first await, so its items are read synchronously.
  const items = [...dataTransfer.items]
    .filter((item) => item.kind === "file")
    .map((item) => [item.webkitGetAsEntry(), item.getAsFile()]);
  const filesByItem = await Promise.all(
    items.map(([entry, file]) => (entry?.isDirectory ? collectFiles(entry) : [[file.name, file]])),
  );
  return uploadFiles(directory, filesByItem.flat());
}

export function registerDragSource(element, path) {
  element.draggable = true;
  element.addEventListener("dragstart", (event) => event.dataTransfer.setData(ROW_MIME_TYPE, path));
  return element;
}

export function registerDropTarget(element, directory, { acceptsRows = true } = {}) {
  const addDragListener = (eventName, handler) =>
    element.addEventListener(eventName, (event) => {
      if (!event.dataTransfer.types.some((type) => type === "Files" || (acceptsRows && type === ROW_MIME_TYPE))) return;
      event.preventDefault();
      event.stopPropagation();
      for (const previousTarget of document.querySelectorAll(".drag-over")) {
        previousTarget.classList.remove("drag-over");
      }
      handler(event);
    });
  addDragListener("dragover", () => element.classList.add("drag-over"));
  addDragListener("dragleave", ({ relatedTarget }) => {
    if (element.contains(relatedTarget)) element.classList.add("drag-over");
  });
  addDragListener(
    "drop",
    withErrorToast((event) => handleDrop(event.dataTransfer, directory)),
  );
  return element;
}
