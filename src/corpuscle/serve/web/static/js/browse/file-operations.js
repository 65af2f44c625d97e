// Dialogs that create, rename, move, describe and delete files and directories.

import { dispatchChangeEvent, postJson } from "../api.js";
import { h } from "../dom.js";
import { formatCount, getBaseName, getParentPath, isWithinDirectory, joinPath } from "../format.js";
import { buildHash, buildHashWithoutDocument, buildHashWithParams, getCurrentRoute, navigateTo } from "../router.js";
import { createField } from "../ui/controls.js";
import { showConfirmDialog, showDialog } from "../ui/dialog.js";
import { createDirectoryInput } from "../ui/path-controls.js";
import { showChangeToast } from "./change-warnings.js";

/** Updates the route after `oldPath` moved to `newPath`. A null `newPath` means that it was deleted. */
function updateRouteAfterMove(oldPath, newPath) {
  const remapPath = (path) => newPath + path.slice(oldPath.length);
  const { page, path, params } = getCurrentRoute();
  if (params.open && isWithinDirectory(params.open, oldPath)) {
    const hash = newPath ? buildHashWithParams({ open: remapPath(params.open) }) : buildHashWithoutDocument();
    navigateTo(hash, { replace: true });
  }
  if (page === "browse" && isWithinDirectory(path, oldPath)) {
    const directory = newPath ? remapPath(path) : getParentPath(oldPath);
    navigateTo(buildHash(page, directory, getCurrentRoute().params), { replace: true });
  }
}

async function applyChange(route, body, message) {
  const result = await postJson(route, body);
  if (["rename", "move", "delete"].includes(route)) {
    updateRouteAfterMove(body.path, route === "delete" ? null : result.path);
  }
  dispatchChangeEvent();
  showChangeToast(message, result);
}

export function createNameInput(value = "") {
  const input = h("input", {
    value,
    required: true,
    pattern: "[^\\/]*[^\\/\\s][^\\/]*",
    title: "The name must not contain /",
    autocomplete: "off",
  });
  const stemLength = value.lastIndexOf(".") > 0 ? value.lastIndexOf(".") : value.length;
  input.addEventListener("focus", () => input.setSelectionRange(0, stemLength), { once: true });
  return input;
}

export function showNewDirectoryDialog(parent) {
  const nameInput = createNameInput();
  const submitForm = () => applyChange("mkdir", { path: joinPath(parent, nameInput.value.trim()) }, "Folder created");
  return showDialog({
    title: "New folder",
    content: createField("Name", nameInput),
    submitLabel: "Create",
    onSubmit: submitForm,
  });
}

export function showRenameDialog(path) {
  const nameInput = createNameInput(getBaseName(path));
  const submitForm = () => {
    const newName = nameInput.value.trim();
    if (newName === getBaseName(path)) return true;
    return applyChange("rename", { path, name: newName }, "Renamed");
  };
  return showDialog({
    title: `Rename “${getBaseName(path)}”`,
    content: createField("Name", nameInput),
    submitLabel: "Rename",
    onSubmit: submitForm,
  });
}

/** Asks for confirmation even after a drop, because a move can change who has access. */
export function showMoveDialog(path, suggestedDirectory = getParentPath(path)) {
  const [directoryInput, suggestions] = createDirectoryInput(suggestedDirectory, { required: true, placeholder: null });
  const submitForm = () => {
    const target = `/${directoryInput.value.trim().replace(/^\/+|\/+$/g, "")}`;
    if (target === getParentPath(path)) return true;
    return applyChange("move", { path, to: joinPath(target, getBaseName(path)) }, `Moved to ${target}`);
  };
  const content = [
    createField("To folder", directoryInput, "Anyone with access to that folder will be able to read this item."),
    suggestions,
  ];
  return showDialog({ title: `Move “${getBaseName(path)}”`, content, submitLabel: "Move", onSubmit: submitForm });
}

export function showDeleteDialog({ path, kind, files: fileCount }, version) {
  const contents = fileCount ? ` and the ${formatCount(fileCount, "file")} in it` : "";
  const subject = kind === "folder" ? `The folder${contents}` : "The file";
  const submitForm = () =>
    applyChange("delete", { path, recursive: kind === "folder", version: kind === "file" ? version : null }, "Deleted");
  return showConfirmDialog(
    `Delete “${getBaseName(path)}”?`,
    `${subject} will be removed for everyone. It remains in earlier snapshots, visible to anyone who can read this folder.`,
    "Delete",
    submitForm,
  );
}

export function showDescribeDialog({ path, description, template }) {
  const descriptionInput = h("textarea", { rows: 3, value: description });
  const templateInput = h("textarea.code", { rows: 7, value: template });
  // Null preserves an inherited template.
  const getEditedValue = (input, originalValue) => (input.value === (originalValue ?? "") ? null : input.value);
  const submitForm = () =>
    applyChange(
      "describe",
      {
        path,
        description: getEditedValue(descriptionInput, description),
        template: getEditedValue(templateInput, template),
      },
      "Saved",
    );
  const content = [
    createField("Description", descriptionInput),
    createField("Template", templateInput, "New notes in this folder and its subfolders start with this Markdown."),
  ];
  return showDialog({ title: `Describe “${getBaseName(path)}”`, content, submitLabel: "Save", onSubmit: submitForm });
}
