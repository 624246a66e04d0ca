// Colours for code, by what most languages have in common.

import { element } from "./dom.js";

const PLAIN = /^(|text|txt|plaintext|markdown|md|output|diff)$/i;
const HASH_COMMENTS = /^(py|python|sh|bash|shell|zsh|ruby|rb|r|perl|ya?ml|toml|make|makefile|dockerfile)$/i;
const KEYWORDS = `and as async await break case catch class const continue def do elif else enum except export
  false False finally fn for from func function if impl import in interface is lambda let match new None not null or
  package pass pub public raise return static struct switch throw true True try type use var void while with yield`;

const tokens = (comment) =>
  new RegExp(
    [
      `(?<comment>${comment.source})`,
      /(?<string>"""[^]*?(?:"""|$)|"(?:\\.|[^"\\\n]){0,999}"|'(?:\\.|[^'\\\n]){0,999}')/.source,
      /(?<number>\b\d[\w.]*)/.source,
      `\\b(?<keyword>${KEYWORDS.split(/\s+/).join("|")})\\b`,
    ].join("|"),
    "g",
  );
const WITH_HASHES = tokens(/(?<!\S)#.*/);
const WITH_SLASHES = tokens(/(?<!:)\/\/.*|\/\*[^]*?(?:\*\/|$)/);

export function highlight(text, language) {
  if (PLAIN.test(language)) return [text];
  const parts = [];
  let at = 0;
  for (const match of text.matchAll(HASH_COMMENTS.test(language) ? WITH_HASHES : WITH_SLASHES)) {
    const className = Object.keys(match.groups).find((kind) => match.groups[kind]);
    parts.push(text.slice(at, match.index), element("span", { className }, match[0]));
    at = match.index + match[0].length;
  }
  return [...parts, text.slice(at)];
}
