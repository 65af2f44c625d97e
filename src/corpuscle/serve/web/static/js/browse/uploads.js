// The upload queue and its progress panel. Uploads continue across page navigation.

import { ApiError, dispatchChangeEvent, postJson, uploadFile } from "../api.js";
import { h, setChildren } from "../dom.js";
import { capitalizeSentence, formatBytes, formatCount, formatNumber, getBaseName, joinPath } from "../format.js";
import { session } from "../session.js";
import { createBadge, createButton, createIconButton } from "../ui/controls.js";
import { createFileIcon } from "../ui/icons.js";
import { createDocumentLink } from "../ui/path-controls.js";
import { createSpinner } from "../ui/states.js";
import { renderChangeWarnings } from "./change-warnings.js";

const MAX_CONCURRENT_UPLOADS = 3;
const RATE_LIMIT_RETRY_SECONDS = 2;

const queue = [];
const uploadCounts = { running: 0, done: 0, failed: 0 };
const heading = h("strong.grow", { role: "status" });
const list = h("ul");
const dismissButton = createIconButton("Close uploads", "close", () => {
  uploadPanel.remove();
  setChildren(list);
  Object.assign(uploadCounts, { done: 0, failed: 0 });
});
const uploadPanel = h(
  "section.upload-panel",
  { "aria-label": "Uploads" },
  h("header.row", heading, dismissButton),
  list,
);

addEventListener("beforeunload", (event) => {
  if (uploadCounts.running) event.preventDefault();
});

function renderJobRow({ row, path }, statusElement, ...lines) {
  setChildren(
    row,
    h(".row", h("span.document-link.grow", createFileIcon(path), h("bdi", getBaseName(path))), statusElement),
    lines,
  );
}

async function uploadWithRetries(job) {
  const { file, path, version } = job;
  const maxBytes = session.user.max_upload_bytes;
  if (file.size > maxBytes) {
    throw new ApiError(`The file is ${formatBytes(file.size)}, but the upload limit is ${formatBytes(maxBytes)}.`, 413);
  }
  const progressBar = h("progress", { max: 1, "aria-label": "Upload progress" });
  renderJobRow(job, progressBar);
  const handleProgress = (fraction) => {
    if (fraction < 1) progressBar.value = fraction;
    else renderJobRow(job, [h("small", "Processing"), createSpinner()]);
  };
  while (true) {
    try {
      return await uploadFile("upload", { path, version }, file, handleProgress);
    } catch (error) {
      if (error.status !== 429) throw error;
      await new Promise((resolve) => setTimeout(resolve, RATE_LIMIT_RETRY_SECONDS * 1000));
    }
  }
}

async function runUploadJob(job) {
  try {
    const change = await uploadWithRetries(job);
    const statusElement =
      change.status === "ok" ? h("span.badge.success", "Searchable") : createBadge(change.status ?? "done");
    setChildren(
      job.row,
      h(".row", createDocumentLink(change.path), h(".grow"), statusElement),
      change.reason && h("small", capitalizeSentence(change.reason)),
      renderChangeWarnings(change),
    );
    uploadCounts.done++;
  } catch (error) {
    const isConflict = error.status === 409;
    const retryButton = createButton(
      isConflict ? "Replace" : "Try again",
      null,
      async () => {
        if (isConflict) job.version = (await postJson("details", { path: job.path })).version;
        uploadCounts.failed--;
        enqueueJob(job);
      },
      "small",
    );
    renderJobRow(
      job,
      error.status === 413 ? createBadge("too_large") : retryButton,
      h("small.failed", isConflict ? "A file with this name already exists." : error.message),
    );
    uploadCounts.failed++;
  }
}

function processQueue() {
  while (uploadCounts.running < MAX_CONCURRENT_UPLOADS && queue.length) {
    uploadCounts.running++;
    runUploadJob(queue.shift()).then(() => {
      uploadCounts.running--;
      processQueue();
      if (!uploadCounts.running) dispatchChangeEvent();
    });
  }
  const remainingCount = uploadCounts.running + queue.length;
  const failureSuffix = uploadCounts.failed ? `, ${formatNumber(uploadCounts.failed)} not uploaded` : "";
  heading.textContent = remainingCount
    ? `Uploading ${formatCount(remainingCount, "file")}…`
    : `${formatCount(uploadCounts.done, "file")} uploaded${failureSuffix}`;
  dismissButton.hidden = remainingCount > 0;
}

function enqueueJob(job) {
  renderJobRow(job, h("small", "Waiting"));
  queue.push(job);
  processQueue();
}

/** Queues `files`, which are [path relative to `directory`, File] pairs. */
export async function uploadFiles(directory, files) {
  if (!files.length) throw new ApiError("There were no files to upload.");
  const details = await postJson("details", { path: directory });
  if (!details.can_write) {
    const hint = session.user.home ? ` Try ${session.user.home}.` : "";
    throw new ApiError(`You cannot add files to ${directory}.${hint}`, 403);
  }
  document.body.append(uploadPanel);
  for (const [name, file] of files) {
    enqueueJob({ path: joinPath(directory, name), file, row: list.appendChild(h("li")) });
  }
}

export function chooseFiles(onSelected) {
  const input = h("input", {
    type: "file",
    multiple: true,
    onchange: () => onSelected([...input.files].map((file) => [file.name, file])),
  });
  input.click();
}
