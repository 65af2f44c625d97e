// HTTP API client. A failed request throws an ApiError whose message is suitable for display.

import { h } from "./dom.js";
import { capitalizeSentence } from "./format.js";
import { getToken } from "./session.js";

const NETWORK_ERROR_MESSAGE = "The service cannot be reached. Check your connection and try again.";

/** Emits "unauthorized" on a 401 response, and "changed" after this user modifies files or shares. */
export const apiEvents = new EventTarget();
export const dispatchChangeEvent = () => apiEvents.dispatchEvent(new Event("changed"));

export class ApiError extends Error {
  constructor(message, status = 0) {
    super(capitalizeSentence(message));
    this.status = status;
  }
}

function createResponseError(status, body) {
  if (status === 401) apiEvents.dispatchEvent(new Event("unauthorized"));
  return new ApiError(body?.error ?? `The service responded with status ${status}.`, status);
}

const omitNullValues = (values) =>
  Object.fromEntries(Object.entries(values).filter(([, value]) => value !== undefined && value !== null));
const buildUrl = (route, query) => `v1/${route}${query ? `?${new URLSearchParams(omitNullValues(query))}` : ""}`;

async function sendRequest(route, { body, query, signal, method = body ? "POST" : "GET", token = getToken() }) {
  const headers = { Authorization: `Bearer ${token}`, ...(body && { "Content-Type": "application/json" }) };
  let response;
  try {
    response = await fetch(buildUrl(route, query), {
      method,
      headers,
      signal,
      body: body && JSON.stringify(omitNullValues(body)),
      cache: "no-store",
    });
  } catch (error) {
    throw error.name === "AbortError" ? error : new ApiError(NETWORK_ERROR_MESSAGE);
  }
  if (!response.ok) throw createResponseError(response.status, await response.json().catch(() => null));
  return response;
}

export async function postJson(route, body = {}, options = {}) {
  const response = await sendRequest(route, { body, ...options });
  return response.json();
}

export async function postForText(route, body) {
  const response = await sendRequest(route, { body });
  return response.text();
}

export async function getJson(route, options = {}) {
  const response = await sendRequest(route, options);
  return response.json();
}

/** Yields the [name, data] of each server-sent event. */
export async function* streamEvents(route, body, signal) {
  const response = await sendRequest(route, { body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let buffer = "";
  while (true) {
    const { value, done } = await reader.read().catch((error) => {
      throw signal.aborted ? error : new ApiError(NETWORK_ERROR_MESSAGE);
    });
    if (done) return;
    const blocks = (buffer + value).split("\n\n");
    buffer = blocks.pop();
    for (const block of blocks) {
      const match = /^event: (\w+)\ndata: (.*)/s.exec(block);
      if (match) yield [match[1], JSON.parse(match[2])];
    }
  }
}

/** Uploads `file` as the request body. Uses XMLHttpRequest because fetch does not report upload progress. */
export function uploadFile(route, query, file, onProgress) {
  return new Promise((resolve, reject) => {
    const xhr = new XMLHttpRequest();
    xhr.open("POST", buildUrl(route, query));
    xhr.responseType = "json";
    xhr.setRequestHeader("Authorization", `Bearer ${getToken()}`);
    xhr.setRequestHeader("Content-Type", "application/octet-stream");
    xhr.upload.onprogress = (event) => onProgress(event.total ? event.loaded / event.total : 1);
    xhr.onload = () =>
      xhr.status < 300 ? resolve(xhr.response) : reject(createResponseError(xhr.status, xhr.response));
    xhr.onerror = () => reject(new ApiError(NETWORK_ERROR_MESSAGE));
    xhr.send(file);
  });
}

/** Saves a response as a file. The MIME type is replaced so that the browser never renders it on this origin. */
export async function downloadFile(route, options, fileName) {
  const response = await sendRequest(route, options);
  const blob = new Blob([await response.blob()], { type: "application/octet-stream" });
  const href = URL.createObjectURL(blob);
  h("a", { href, download: fileName }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
