// The Markdown note editor.

import { ApiError, dispatchChangeEvent, postForText, postJson } from "../api.js";
import { h } from "../dom.js";
import { getBaseName, joinPath } from "../format.js";
import { buildDocumentHash, navigateTo } from "../router.js";
import { createField } from "../ui/controls.js";
import { showConfirmDialog, showDialog } from "../ui/dialog.js";
import { showChangeToast } from "./change-warnings.js";
import { createNameInput } from "./file-operations.js";

export const isNote = (path) => /\.md$/i.test(path);

function showEditorDialog(title, initialText, nameInput, saveNote) {
  const textArea = h("textarea.code", { value: initialText, "aria-label": "Text", placeholder: "Write in Markdown" });
  const originalText = textArea.value; // line endings as normalized by the browser
  textArea.setSelectionRange(0, 0);
  textArea.addEventListener("keydown", (event) => {
    if ((event.ctrlKey || event.metaKey) && ["Enter", "s"].includes(event.key)) {
      event.preventDefault();
      textArea.form.requestSubmit();
    }
  });
  const submitForm = async () => {
    const change = await saveNote(textArea.value);
    navigateTo(buildDocumentHash(change.path));
    dispatchChangeEvent();
    showChangeToast("Saved", change);
  };
  const canClose = () =>
    textArea.value === originalText ||
    showConfirmDialog("Discard your changes?", "They have not been saved.", "Discard");
  const handleBeforeUnload = (event) => {
    if (textArea.value !== originalText) event.preventDefault();
  };
  addEventListener("beforeunload", handleBeforeUnload);
  const dialogResult = showDialog({
    title,
    content: [nameInput && createField("Name", nameInput), textArea],
    submitLabel: "Save",
    onSubmit: submitForm,
    canClose,
    classes: "editor",
  });
  return dialogResult.finally(() => removeEventListener("beforeunload", handleBeforeUnload));
}

export function createNote({ path: directory, template }) {
  const nameInput = createNameInput();
  return showEditorDialog("New note", template, nameInput, (noteText) => {
    const path = joinPath(directory, nameInput.value.trim());
    return postJson("write", { path: isNote(path) ? path : `${path}.md`, text: noteText });
  });
}

export async function editNote(path) {
  // Read `version` before the text: if the note changes in between, the save fails instead of overwriting it.
  const { version } = await postJson("details", { path });
  const initialText = await postForText("download", { path });
  if (initialText.includes("\uFFFD")) {
    throw new ApiError("This note is not encoded in UTF-8, so editing it here would corrupt it. Download it instead.");
  }
  return showEditorDialog(`Edit “${getBaseName(path)}”`, initialText, null, (noteText) =>
    postJson("write", { path, text: noteText, version }),
  );
}
