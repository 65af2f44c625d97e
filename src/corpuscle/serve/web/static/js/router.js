// Hash router. The URL stores the state: #/PAGE/PATH?PARAMETERS. Any page can have the document panel open.

const PANEL_PARAMS = ["open", "page", "line", "section", "quote", "words", "snapshot", "tab", "wide"];
const CLEARED_PANEL_PARAMS = Object.fromEntries(PANEL_PARAMS.map((name) => [name, null]));

function decodePath(encodedPath) {
  try {
    return decodeURIComponent(encodedPath);
  } catch {
    return encodedPath; // invalid percent-encoding, such as a literal %
  }
}

export function getCurrentRoute() {
  const [, page, path, query] = /^#?\/?([^/?]*)([^?]*)\??(.*)$/.exec(location.hash);
  const params = Object.fromEntries(new URLSearchParams(query));
  return { page: page || "browse", path: decodePath(path).replace(/\/+$/, "") || "/", params };
}

export function buildHash(page, path = "/", params = {}) {
  const query = String(new URLSearchParams(Object.entries(params).filter(([, value]) => value)));
  const encodedPath = path === "/" ? "" : path.split("/").map(encodeURIComponent).join("/");
  return `#/${page}${encodedPath}${query && "?"}${query.replaceAll("%2F", "/")}`;
}

/** Returns the current hash with `changes` applied to its parameters. A null value removes a parameter. */
export function buildHashWithParams(changes) {
  const { page, path, params } = getCurrentRoute();
  return buildHash(page, path, { ...params, ...changes });
}

export const buildDocumentHash = (path, position = {}) =>
  buildHashWithParams({ ...CLEARED_PANEL_PARAMS, wide: getCurrentRoute().params.wide, open: path, ...position });
export const buildHashWithoutDocument = () => buildHashWithParams(CLEARED_PANEL_PARAMS);

/** Navigates to `hash`. With `replace`, the current history entry is replaced. */
export function navigateTo(hash, { replace = false } = {}) {
  if (hash === location.hash) return;
  history[replace ? "replaceState" : "pushState"](null, "", hash);
  dispatchEvent(new HashChangeEvent("hashchange"));
}
