// Modal dialogs. The browser traps focus inside an open dialog and restores it on close.

import { h, setChildren } from "../dom.js";
import { createNotice } from "./states.js";

/**
 * Shows a modal form. `onSubmit` runs on Enter or the submit button; if it throws, the dialog stays open with its
 * input and shows the error. Resolves with the result of `onSubmit`, or with undefined if the user cancels.
 */
export function showDialog({
  title,
  content,
  submitLabel,
  onSubmit,
  danger = false,
  classes = "",
  cancelLabel = "Cancel",
  canClose = () => true,
}) {
  return new Promise((resolve) => {
    const errorElement = h(".form-error");
    const submitButton =
      submitLabel && h(`button.button.${danger ? "danger" : "primary"}`, { type: "submit" }, submitLabel);
    const closeDialog = (result) => {
      element.close();
      element.remove();
      resolve(result);
    };
    const handleCancel = async (event) => {
      event.preventDefault();
      if (!submitButton?.disabled && (await canClose())) closeDialog();
    };
    const handleSubmit = async (event) => {
      event.preventDefault();
      if (!submitButton || submitButton.disabled) return;
      const previouslyFocused = document.activeElement;
      submitButton.disabled = true;
      try {
        const result = await onSubmit();
        closeDialog(result ?? true);
      } catch (error) {
        setChildren(errorElement, createNotice(error.message, "error"));
        submitButton.disabled = false;
        previouslyFocused.focus();
      }
    };
    const footer = h(
      "footer",
      h("button.button", { type: "button", onclick: handleCancel, autofocus: danger }, cancelLabel),
      submitButton,
    );
    const form = h("form", { onsubmit: handleSubmit }, h("h2", title), content, errorElement, footer);
    const element = h(`dialog.${classes}`, { "aria-label": title, oncancel: handleCancel }, form);
    // A second Escape closes a dialog even if the cancel event is prevented, so the keydown is intercepted instead.
    element.addEventListener("keydown", (event) => event.key === "Escape" && handleCancel(event));
    document.body.append(element);
    element.showModal();
  });
}

export const showConfirmDialog = (title, text, submitLabel, onSubmit = () => true) =>
  showDialog({ title, content: h("p", text), submitLabel, onSubmit, danger: true });
