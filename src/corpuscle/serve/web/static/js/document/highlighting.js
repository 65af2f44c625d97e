// Highlights a quote or search terms in a rendered document.

import { h } from "../dom.js";

// Characters that can differ between the stored Markdown and the rendered text.
const MARKDOWN_SYNTAX = /[\s*_`|#\\[\]>:~+-]/g;
const MAX_HIGHLIGHTED_WORDS = 2000;

function collectTextNodes(roots) {
  return roots.flatMap((root) => {
    const walker = document.createTreeWalker(root, NodeFilter.SHOW_TEXT);
    const nodes = [];
    while (walker.nextNode()) nodes.push(walker.currentNode);
    return nodes;
  });
}

function highlightRange(node, start, end) {
  const range = new Range();
  const mark = h("mark");
  range.setStart(node, start);
  range.setEnd(node, end);
  range.surroundContents(mark);
  return mark;
}

/** Returns the text without `ignoredPattern`, each character's [node, offset], and the index of `startElement`. */
function indexText(roots, ignoredPattern, startElement) {
  const positions = [];
  let text = "";
  let start = null;
  for (const node of collectTextNodes(roots)) {
    if (startElement?.contains(node)) start ??= text.length;
    const maskedText = node.data.replace(ignoredPattern, "\0");
    for (let offset = 0; offset < maskedText.length; offset++) {
      if (maskedText[offset] !== "\0") positions.push([node, offset]);
    }
    text += maskedText.replaceAll("\0", "");
  }
  return { text, positions, start: start ?? 0 };
}

/** Highlights the first occurrence of `quote` at or after `startElement`. Returns the <mark> elements. */
export function highlightQuote(roots, quote, startElement) {
  // Link URLs, line breaks in table cells and list numbers are in the stored text but not in the rendered text.
  const strippedQuote = quote.replace(/\]\([^)]*(\)|$)|<br>|&#124;/g, "");
  const { text, positions, start } = indexText(roots, MARKDOWN_SYNTAX, startElement);
  for (const quoteVariant of [quote, strippedQuote, strippedQuote.replace(/^\s*\d+[.)] /gm, "")]) {
    const expected = quoteVariant.replace(MARKDOWN_SYNTAX, "");
    const index = expected ? text.indexOf(expected, start) : -1;
    if (index < 0) continue;
    const matchPositions = positions.slice(index, index + expected.length);
    const [firstNode, firstOffset] = matchPositions[0];
    const [lastNode, lastOffset] = matchPositions.at(-1);
    // Syntax characters at either end of the quote, as in "[***] days", are highlighted if they are rendered.
    const maskedQuote = quoteVariant.replace(MARKDOWN_SYNTAX, "\0");
    const prefix = quoteVariant.slice(0, maskedQuote.search(/[^\0]/));
    const suffix = quoteVariant.slice(maskedQuote.replace(/\0+$/, "").length);
    const startOffset = firstOffset - (firstNode.data.endsWith(prefix, firstOffset) ? prefix.length : 0);
    const endOffset = lastOffset + 1 + (lastNode.data.startsWith(suffix, lastOffset + 1) ? suffix.length : 0);
    return [...new Set(matchPositions.map(([node]) => node))].map((node) =>
      highlightRange(node, node === firstNode ? startOffset : 0, node === lastNode ? endOffset : node.length),
    );
  }
  return [];
}

export function highlightWords(roots, words) {
  const escapedWords = words.map((word) => word.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"));
  // Other scripts may not separate words.
  const wordCharacter = "[\\p{Script=Latin}\\p{Script=Cyrillic}\\p{Script=Greek}\\p{N}]";
  const pattern = new RegExp(`(?<!${wordCharacter})(?:${escapedWords.join("|")})(?!${wordCharacter})`, "giu");
  const matches = collectTextNodes(roots).flatMap((node) =>
    [...node.data.matchAll(pattern)].map((match) => [node, match]),
  );
  // Reverse order keeps the offsets of earlier matches valid when a text node is split.
  for (const [node, match] of matches.slice(0, MAX_HIGHLIGHTED_WORDS).reverse()) {
    highlightRange(node, match.index, match.index + match[0].length);
  }
}
