// The dialogs that start a scan and a review grid.

import { postJson } from "../api.js";
import { h } from "../dom.js";
import { joinPath } from "../format.js";
import { buildHash, navigateTo } from "../router.js";
import { createButton, createField, createIconButton, createSelect } from "../ui/controls.js";
import { showDialog } from "../ui/dialog.js";
import { createDirectoryInput } from "../ui/path-controls.js";

const RECALL_CHOICES = [
  ["all", "Read every document"],
  ["0.95", "Find at least 95%"],
  ["0.9", "Find at least 90%"],
  ["0.8", "Find at least 80%"],
];
const ANSWER_TYPES = [
  ["text", "Text"],
  ["yes/no", "Yes or no"],
  ["number", "Number"],
  ["date", "Date"],
];

async function startJob(kind, body) {
  const job = await postJson(`jobs/${kind}`, body);
  navigateTo(buildHash("reviews", `/${job.id}`));
}

const getDirectoryPath = (input) => `/${input.value.trim().replace(/^\/+|\/+$/g, "")}`;

export function showScanDialog(initialDirectory) {
  const criterionInput = h("textarea", {
    rows: 2,
    required: true,
    maxlength: 2000,
    placeholder: "has a change of control clause",
  });
  const [directoryInput, suggestions] = createDirectoryInput(initialDirectory);
  const recallSelect = createSelect("Thoroughness", RECALL_CHOICES, "0.9");
  const submitForm = () =>
    startJob("scan", {
      criterion: criterionInput.value.trim(),
      folder: getDirectoryPath(directoryInput),
      ...(recallSelect.value === "all" ? { exhaustive: true } : { recall: Number(recallSelect.value) }),
    });
  const content = [
    createField("Find each document that…", criterionInput, "Use a criterion that a single passage can satisfy."),
    createField("In folder", directoryInput),
    suggestions,
    createField(
      "Thoroughness",
      recallSelect,
      "With a target, the scan stops once a random sample shows that it is met.",
    ),
  ];
  return showDialog({ title: "New scan", content, submitLabel: "Start", onSubmit: submitForm });
}

export function showGridDialog(initialDirectory) {
  const questionList = h(".stack");
  function addQuestionRow() {
    const input = h("input.grow", {
      "aria-label": "Question",
      required: !questionList.firstChild,
      maxlength: 10_000,
      placeholder: "What is the notice period?",
    });
    const row = h(
      ".row",
      input,
      createSelect("Answer type", ANSWER_TYPES),
      createIconButton("Remove the question", "close", () => {
        if (row.nextSibling || row.previousSibling) row.remove();
        else input.value = "";
      }),
    );
    questionList.append(row);
    input.focus();
  }
  addQuestionRow();
  const [directoryInput, suggestions] = createDirectoryInput(initialDirectory);
  const patternInput = h("input", { value: "*", required: true, spellcheck: "false" });
  const submitForm = () => {
    const questionEntries = [...questionList.children].map(({ children: [input, type] }) => ({
      question: input.value.trim(),
      type: type.value,
    }));
    const fileGlob = joinPath(
      getDirectoryPath(directoryInput).replace(/[\\*?[\]{}]/g, "\\$&"),
      `**/${patternInput.value.trim()}`,
    );
    return startJob("batch", {
      questions: questionEntries.filter(({ question }) => question),
      folder: getDirectoryPath(directoryInput),
      each: fileGlob,
    });
  };
  const content = [
    h(
      ".field",
      h("span", "Questions to ask of every file"),
      questionList,
      h("div", createButton("Add a question", "plus", addQuestionRow, "ghost.small")),
    ),
    createField("In folder", directoryInput),
    suggestions,
    createField("File names", patternInput, "Such as *.pdf, or * for every file."),
  ];
  return showDialog({
    title: "New review grid",
    content,
    submitLabel: "Start",
    onSubmit: submitForm,
    classes: "large",
  });
}
