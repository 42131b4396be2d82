// Making hidden characters visible. One that draws nothing, or reorders its neighbours, could make a command look like another.

const UNSEEN = String.raw`[\p{Cc}\p{Cf}\p{Cs}\p{Co}\p{Zl}\p{Zp}\p{Default_Ignorable_Code_Point}\u2800]`;
const IN_EMOJI = String.raw`(?<=\p{ExtPict})\ufe0f|(?<=[\p{ExtPict}\p{EMod}]\ufe0f?)\u200d\p{ExtPict}`;
const IN_PROSE = new RegExp(String.raw`((?![\t\n]|\r\n|${IN_EMOJI})${UNSEEN})`, "gu");
// To a shell, a carriage return is no line end, and a no-break space is no space.
const IN_CODE = new RegExp(String.raw`((?![\t\n ]|${IN_EMOJI})(?:${UNSEEN}|\p{Zs}))`, "gu");
const RIGHT_TO_LEFT = /([\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc\u{10800}-\u{10fff}\u{1e800}-\u{1efff}]+)/u;
const MAX_ELEMENTS = 2000;

/** A character's code. A byte of a name that is not UTF-8 comes as half of a surrogate pair. */
function codeOf(char) {
  const hex = char.codePointAt(0).toString(16).toUpperCase();
  return /^DC[89A-F].$/.test(hex) ? `\\x${hex.slice(2)}` : `U+${hex.padStart(4, "0")}`;
}

const element = (tag, textContent, title = "") => Object.assign(document.createElement(tag), { textContent, title });

/** Text with a code for each hidden character, for places that cannot hold elements. */
export const spelled = (text, hidden = IN_PROSE) => text.replace(hidden, (char) => `‹${codeOf(char)}›`);

/** Text and elements, with a mark for each hidden character. Everything on a page goes through this. */
export function visible(text, hidden = IN_PROSE) {
  const parts = text.split(hidden);
  if (parts.length > MAX_ELEMENTS) return [spelled(text, hidden)];
  return parts.map((part, n) => (n % 2 ? element("mark", codeOf(part), "A hidden character") : part));
}

/** Like `visible`, for code. The style sheet keeps code in its written order, and this turns right-to-left words back. */
export function exact(text) {
  const parts = visible(text, IN_CODE);
  if (text.split(RIGHT_TO_LEFT, MAX_ELEMENTS).length === MAX_ELEMENTS) return parts;
  const words = (part) => part.split(RIGHT_TO_LEFT).map((each, n) => (n % 2 ? element("bdi", each) : each));
  return parts.flatMap((part) => (typeof part === "string" ? words(part) : part));
}

export const countHidden = (code) => code.match(IN_CODE)?.length ?? 0;

/** A file's text without its byte order mark, and without carriage returns if every line has one. `traits` names those. */
export function fileText(text) {
  const [bom, crlf] = [text.startsWith("\ufeff"), text.includes("\r\n") && !/(?<!\r)\n/.test(text)];
  return { text: text.slice(bom ? 1 : 0).replaceAll("\r\n", crlf ? "\n" : "\r\n"), traits: [bom && "BOM", crlf && "CRLF"].filter(Boolean) };
}

export const shortened = (text, most) => (text.length > most ? `${text.slice(0, most).toWellFormed()}…` : text);
