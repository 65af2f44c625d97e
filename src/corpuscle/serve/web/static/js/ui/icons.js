// Line icons in a 20 x 20 view box.

import { getExtension } from "../format.js";

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";
const buildCirclePath = (x, y, radius) =>
  `M${x - radius} ${y}a${radius} ${radius} 0 1 0 ${2 * radius} 0a${radius} ${radius} 0 1 0 ${-2 * radius} 0`;
const FILE_PATH = "M5.5 2.5h6l4 4v10a1 1 0 0 1-1 1h-9a1 1 0 0 1-1-1v-13a1 1 0 0 1 1-1zM11.5 2.5v4h4";
const FOLDER_PATH = "M2.5 5a1 1 0 0 1 1-1h4l2 2h7a1 1 0 0 1 1 1v8a1 1 0 0 1-1 1h-13a1 1 0 0 1-1-1z";
const FRAME_PATH = "M4 3.5h12a1 1 0 0 1 1 1v11a1 1 0 0 1-1 1H4a1 1 0 0 1-1-1v-11a1 1 0 0 1 1-1z";

const ICON_PATHS = {
  file: FILE_PATH,
  text: `${FILE_PATH}M7.5 10.5h5M7.5 13.5h5`,
  folder: FOLDER_PATH,
  "new-folder": `${FOLDER_PATH}M10 9v4M8 11h4`,
  move: `${FOLDER_PATH}M7 11h6M11 9l2 2-2 2`,
  grid: `${FRAME_PATH}M3 8h14M3 12.2h14M8 3.5v13`,
  image: `${FRAME_PATH}M3 14l4-4 4 4 2-2 4 3.5${buildCirclePath(13, 7.5, 0.8)}`,
  mail: "M3.5 4.5h13a1 1 0 0 1 1 1v9a1 1 0 0 1-1 1h-13a1 1 0 0 1-1-1v-9a1 1 0 0 1 1-1zM3 5.5l7 5.5 7-5.5",
  box: "M2.5 4h15v3.5h-15zM4 7.5V16h12V7.5M8.2 10.5h3.6",
  home: "M3.5 9 10 3.5 16.5 9v7.5H12V12H8v4.5H3.5z",
  search: `${buildCirclePath(9, 9, 5.5)}M13 13l4 4`,
  ask: "M4.5 3.5h11A1.5 1.5 0 0 1 17 5v7.5a1.5 1.5 0 0 1-1.5 1.5H9l-3.5 3v-3h-1A1.5 1.5 0 0 1 3 12.5V5a1.5 1.5 0 0 1 1.5-1.5zM6.5 7.2h7M6.5 10.2h4",
  scan: "M3 5l1.5 1.5L7 4M3 10.5 4.5 12 7 9.5M10 5.5h7M10 11h7M10 16h7M4 16h2",
  refresh: "M16.5 10a6.5 6.5 0 1 1-2-4.7M15 2v3.8h-3.8",
  upload: "M10 13V3.5M6.2 7 10 3.2 13.8 7M3.5 13v3.5h13V13",
  download: "M10 3.5V13M6.2 9.2 10 13l3.8-3.8M3.5 13v3.5h13V13",
  people: `${buildCirclePath(7.5, 7, 2.8)}M2.5 16.5a5 4.3 0 0 1 10 0M12.8 4.4a2.8 2.8 0 0 1 0 5.2M14.7 12.7a4.5 4.2 0 0 1 2.8 3.8`,
  edit: "M3.5 16.5l.8-3.5 9.2-9.2 2.7 2.7L7 15.7zM11.7 5.6l2.7 2.7",
  trash: "M3.5 5.5h13M8 5.5v-2h4v2M5 5.5l.8 11h8.4l.8-11M8.5 9v4.5M11.5 9v4.5",
  link: "M8 12l4-4M9 6l1.5-1.5a3.5 3.5 0 0 1 5 5L14 11M11 14l-1.5 1.5a3.5 3.5 0 0 1-5-5L6 9",
  tag: `M3 3h7l7 7-7 7-7-7z${buildCirclePath(6.8, 6.8, 0.6)}`,
  more: [4.5, 10, 15.5].map((x) => buildCirclePath(x, 10, 0.7)).join(""),
  menu: "M3.5 5.5h13M3.5 10h13M3.5 14.5h13",
  plus: "M10 4v12M4 10h12",
  close: "M5 5l10 10M15 5 5 15",
  check: "M4 10.5l4 4 8-9",
  right: "M8 5.5l4.5 4.5L8 14.5",
  up: "M10 16V4M5.5 8.5 10 4l4.5 4.5",
  down: "M10 4v12M5.5 11.5 10 16l4.5-4.5",
  expand: "M12 3.5h4.5V8M8 16.5H3.5V12M16.5 3.5l-5 5M3.5 16.5l5-5",
  warning: "M10 3l8 13.5H2zM10 8.2v3.6M10 14.1v.1",
  info: `${buildCirclePath(10, 10, 7.2)}M10 9.2v4.3M10 6.5v.1`,
  logout: "M8 3.5H4v13h4M8.5 10H17M13.5 6.5 17 10l-3.5 3.5",
};

export const LOGO_URL = new URL("../../icon.svg", import.meta.url);

// Each entry is [file type, icon name, extension pattern].
const FILE_TYPES = [
  ["pdf", "text", /^pdf$/],
  ["word", "text", /^(docx?|odt|rtf|epub)$/],
  ["spreadsheet", "grid", /^(xls[xmb]?|ods|[ct]sv)$/],
  ["slides", "image", /^(pptx?|odp)$/],
  ["image", "image", /^(png|jpe?g|tiff?|gif|bmp|webp)$/],
  ["mail", "mail", /^(eml|msg)$/],
  ["archive", "box", /^(zip|tar|t?gz|7z|pst|mbox)$/],
  ["note", "text", /^(md|markdown|txt|html?)$/],
];

export function createIcon(name, ...classes) {
  const svg = document.createElementNS(SVG_NAMESPACE, "svg");
  svg.setAttribute("viewBox", "0 0 20 20");
  svg.setAttribute("aria-hidden", "true");
  svg.classList.add("icon", ...classes);
  svg.appendChild(document.createElementNS(SVG_NAMESPACE, "path")).setAttribute("d", ICON_PATHS[name]);
  return svg;
}

export function createFileIcon(path, kind = "file") {
  if (kind === "folder") return createIcon("folder", "file-type-folder");
  const [fileType, iconName] = FILE_TYPES.find(([, , extensions]) => extensions.test(getExtension(path))) ?? [
    "note",
    "file",
  ];
  return createIcon(iconName, `file-type-${fileType}`);
}
