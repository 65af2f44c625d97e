// A document's tags, and the dialog that adds one.

import { dispatchChangeEvent, postJson } from "../api.js";
import { h } from "../dom.js";
import { capitalizeSentence, formatCount, formatDateTime } from "../format.js";
import { createCheckbox, createField, createIconButton, createTable } from "../ui/controls.js";
import { showDialog } from "../ui/dialog.js";
import { showToast } from "../ui/toast.js";

const DEFAULT_TAGS = ["responsive", "not-responsive", "privileged", "not-privileged"];

/** Lists the Bates numbers in a dialog, because a toast disappears before they can be copied. */
function showClawbackDialog(items) {
  const buildRow = ({ bates, volume, path, cause }) =>
    h(
      "tr",
      [bates, volume, path ?? "Deleted or edited after production", capitalizeSentence(cause)].map((text) =>
        h("td", text),
      ),
    );
  const title = "Already produced: clawback required";
  const content = createTable(title, ["Bates number", "Volume", "Document", "Cause"], items.map(buildRow));
  showDialog({ title, content, classes: "large", cancelLabel: "Close" });
}

async function updateTag(body) {
  const { tag, changed: changedCount, notes, clawback } = await postJson("tag", body);
  dispatchChangeEvent();
  const documentCount = formatCount(changedCount, "document");
  const message = body.remove ? `Removed “${tag}” from ${documentCount}` : `Added “${tag}” to ${documentCount}`;
  showToast([message, notes.map((note) => h("small", capitalizeSentence(note)))], notes.length ? { seconds: 15 } : {});
  if (clawback.length) showClawbackDialog(clawback);
}

export async function showTagDialog(paths, subject) {
  const { known: knownTags } = await postJson("tags", { path: paths[0] });
  const suggestions = h(
    "datalist",
    { id: "tags" },
    [...new Set([...knownTags, ...DEFAULT_TAGS])].map((value) => h("option", { value })),
  );
  const tagInput = h("input", { required: true, list: suggestions.id, autocomplete: "off" });
  const noteInput = h("input", { placeholder: "Optional" });
  const familyCheckbox = createCheckbox("Include the whole family (email and attachments)");
  const submitForm = () =>
    updateTag({
      tag: tagInput.value.trim(),
      paths,
      note: noteInput.value.trim() || null,
      family: familyCheckbox.control.checked,
    });
  return showDialog({
    title: `Tag ${subject}`,
    content: [createField("Tag", tagInput), suggestions, createField("Note", noteInput), familyCheckbox],
    submitLabel: "Tag",
    onSubmit: submitForm,
  });
}

export async function renderTagChips(path, signal) {
  const { items } = await postJson("tags", { path }, { signal }).catch((error) => {
    if (error.status !== 404) throw error;
    return { items: [] }; // the panel reports the missing file
  });
  const renderChip = ({ tag, by: author, time, note }) =>
    h(
      "span.badge.tag",
      { title: [author, formatDateTime(time), note].filter(Boolean).join(" · ") },
      tag,
      createIconButton(`Remove the tag ${tag}`, "close", () => updateTag({ tag, paths: [path], remove: true })),
    );
  return items.map(renderChip);
}
