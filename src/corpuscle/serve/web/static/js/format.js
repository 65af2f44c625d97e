// Path manipulation, and display formatting for numbers, dates and text.

export const getBaseName = (path) => path.slice(path.lastIndexOf("/") + 1) || "All files";
export const getParentPath = (path) => path.slice(0, path.lastIndexOf("/")) || "/";
export const joinPath = (directory, name) => `${directory === "/" ? "" : directory}/${name}`;
export const isWithinDirectory = (path, directory) => path === directory || path.startsWith(joinPath(directory, ""));
export const getExtension = (path) => /\.([a-z0-9]{1,8})$/i.exec(path)?.[1].toLowerCase() ?? "";

/** Returns the ancestors of `path`, then `path`: ["/", "/a", "/a/b"] for "/a/b". */
export const listPathPrefixes = (path) => (path === "/" ? ["/"] : [...listPathPrefixes(getParentPath(path)), path]);

export const formatNumber = (value) => value.toLocaleString();
export const formatCount = (value, noun) => `${formatNumber(value)} ${noun}${value === 1 ? "" : "s"}`;
export const formatPercent = (fraction) => `${Math.floor(fraction * 1000) / 10}%`;
export const capitalizeSentence = (text) =>
  /^[a-z]+[ ;:,]|^[a-z]+$/.test(text) ? text[0].toUpperCase() + text.slice(1) : text;
export const formatLabel = (name) => capitalizeSentence(name.replaceAll("_", " "));

export function formatBytes(byteCount) {
  const exponent = Math.min(4, Math.floor(Math.log10(Math.max(byteCount, 1)) / 3));
  return `${(byteCount / 1000 ** exponent).toFixed(exponent ? 1 : 0)} ${["B", "kB", "MB", "GB", "TB"][exponent]}`;
}

export function formatDuration(seconds) {
  if (seconds < 60) return `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  return seconds < 3600 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

const DATE_FORMAT = new Intl.DateTimeFormat(undefined, { dateStyle: "medium" });
const DATE_TIME_FORMAT = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });

export const formatDate = (timestamp) => (timestamp ? DATE_FORMAT.format(new Date(timestamp)) : "");
export const formatDateTime = (timestamp) => (timestamp ? DATE_TIME_FORMAT.format(new Date(timestamp)) : "");

/** Puts `text` on one line. Markdown syntax is preserved, because `*`, `#` and backticks may be literal text. */
export const collapseWhitespace = (text) => text.replace(/\s+/g, " ").trim();
