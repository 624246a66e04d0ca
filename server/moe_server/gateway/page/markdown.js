// The Markdown that models write, as elements. HTML stays text, and an image becomes a link, as
// loading it would tell another host what the model chose to put in its address.

import { highlight } from "./highlight.js";
import { copyButton, element } from "./dom.js";

const DEEPEST = 12;
const FENCE = /^( *)(`{3,}|~{3,})([^`]*)$/;
const HEADING = /^ {0,3}(#{1,6}) (.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;
const TABLE_RULE = /^[-|: ]+$/;
const INLINE = new RegExp(
  [
    /\\(?<escaped>[!-/:-@[-`{-~])/,
    /(?<!`)(?<ticks>`{1,4})(?<code>[^`].{0,999}?)\k<ticks>(?!`)/,
    /!?\[(?<label>[^[\]\n]{0,500})\]\((?<target>(?:[^\s()]|\([^\s()]{0,200}\)){1,2000})(?: "[^"\n]{0,200}")?\)/,
    /(?<address>https?:\/\/[^\s<>"`]{0,2000}[^\s<>"`.,:;!?')\]*_])/,
    /\*\*(?<strong>\S(?:.{0,999}?\S)??\*?)\*\*/,
    /~~(?<struck>\S.{0,999}?)~~/,
    /(?<![\w*])(?<mark>[*_])(?<emphasis>[^\s*_](?:.{0,999}?[^\s*])??)\k<mark>(?![\w*])/,
  ].map((pattern) => pattern.source).join("|"),
  "g",
);

const sources = new WeakMap(); // of each block's element

/** Blocks that have not changed since the last call stay, and so does a selection in them. */
export function showMarkdown(parent, text) {
  const found = blocks(text.split(/\r?\n/), 0);
  const changed = found.findIndex((block, at) => sources.get(parent.children[at]) !== block.source);
  const kept = changed < 0 ? found.length : changed;
  while (parent.children.length > kept) parent.lastChild.remove();
  for (const { source, make } of found.slice(kept)) sources.set(parent.appendChild(make()), source);
}

function blocks(lines, depth) {
  const found = [];
  for (let at = 0; at < lines.length; ) {
    if (!lines[at].trim()) {
      at++;
      continue;
    }
    const [end, make] = (depth < DEEPEST ? kindAt(lines, at) : paragraph)(lines, at, depth);
    found.push({ source: lines.slice(at, end).join("\n"), make });
    at = end;
  }
  return found;
}

const nested = (lines, depth) => blocks(lines, depth + 1).map((block) => block.make());

/** The first line from `at` on that does not belong. */
function until(lines, at, belongs) {
  while (at < lines.length && belongs(lines[at], at)) at++;
  return at;
}

// Each kind of block returns where it ends, and a function that makes its element.

function kindAt(lines, at) {
  const [line, next = ""] = [lines[at], lines[at + 1]];
  if (FENCE.test(line)) return code;
  if (HEADING.test(line)) return heading;
  if (RULE.test(line)) return () => [at + 1, () => element("hr")];
  if (QUOTE.test(line)) return quote;
  if (ITEM.test(line)) return list;
  const isTable = line.includes("|") && next.includes("|") && next.includes("-") && TABLE_RULE.test(next);
  return isTable ? table : paragraph;
}

function paragraph(lines, at) {
  const end = until(lines, at + 1, (line, here) => line.trim() && kindAt(lines, here) === paragraph);
  return [end, () => element("p", { dir: "auto" }, inline(lines.slice(at, end).join("\n")))];
}

function heading(lines, at) {
  const [, marks, text] = HEADING.exec(lines[at]);
  return [at + 1, () => element(`h${marks.length}`, {}, inline(text))];
}

function code(lines, at) {
  const [, indent, fence, language] = FENCE.exec(lines[at]);
  const closes = (line) => line.trim().startsWith(fence) && /^[`~]+$/.test(line.trim());
  const end = until(lines, at + 1, (line) => !closes(line));
  const make = () => {
    const text = lines.slice(at + 1, end).map((line) => outdent(line, indent.length)).join("\n");
    const caption = element("figcaption", { className: "quiet" }, element("span", {}, language), copyButton(() => text));
    return element("figure", {}, caption, element("pre", {}, element("code", {}, highlight(text, language.trim()))));
  };
  return [end + 1, make];
}

function quote(lines, at, depth) {
  const end = until(lines, at, (line) => QUOTE.test(line));
  const inner = lines.slice(at, end).map((line) => line.replace(QUOTE, ""));
  return [end, () => element("blockquote", {}, nested(inner, depth))];
}

function list(lines, at, depth) {
  const [, indent, first] = ITEM.exec(lines[at]);
  const isInside = (line) => !line.trim() || indentOf(line) > indent.length + 1;
  const items = [];
  for (let item; (item = ITEM.exec(lines[at] ?? "")) && !item[2] === !first; ) {
    const end = until(lines, at + 1, isInside);
    const rest = lines.slice(at + 1, end).map((line) => outdent(line, item[0].length));
    items.push([lines[at].slice(item[0].length), ...rest]);
    at = end;
  }
  const made = () => items.map((item) => element("li", {}, nested(item, depth)));
  return [at, () => (first ? element("ol", { start: Number(first) }, made()) : element("ul", {}, made()))];
}

function table(lines, at) {
  const end = until(lines, at + 2, (line) => line.includes("|"));
  const row = (line, tag) => {
    const cells = line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/);
    return element("tr", {}, cells.map((cell) => element(tag, {}, inline(cell.trim()))));
  };
  return [end, () => element("table", {}, row(lines[at], "th"), lines.slice(at + 2, end).map((line) => row(line, "td")))];
}

const indentOf = (line) => line.length - line.trimStart().length;
const outdent = (line, most) => line.slice(Math.min(most, indentOf(line)));

function inline(text, depth = 0) {
  const parts = [];
  let at = 0;
  for (const match of depth < DEEPEST ? text.matchAll(INLINE) : []) {
    parts.push(text.slice(at, match.index), span(match, depth + 1));
    at = match.index + match[0].length;
  }
  return [...parts, text.slice(at)];
}

function span(match, depth) {
  const { escaped, code, label, target, address, strong, struck, emphasis } = match.groups;
  if (escaped) return escaped;
  if (code) return element("code", {}, code);
  if (address) return link(address, address);
  if (target) return /^(https?:\/\/|mailto:)/i.test(target) ? link(target, label || target) : match[0];
  return element(strong ? "strong" : struck ? "s" : "em", {}, inline(strong ?? struck ?? emphasis, depth));
}

function link(href, text) {
  return element("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, text);
}
