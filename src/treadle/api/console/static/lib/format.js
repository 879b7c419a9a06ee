// Numbers, times and names as text. The server leaves zeros out, and sends large numbers as text.

const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });

export const number = (value = 0) => Number(value).toLocaleString("en");
export const compact = (value = 0) => COMPACT.format(value);
export const percent = (share = 0) => `${Number((share * 100).toFixed(1))}%`;
export const count = (value = 0, noun) =>
  `${number(value)} ${noun}${Number(value) === 1 ? "" : "s"}`;
export const sum = (values) => values.reduce((total, value) => total + Number(value ?? 0), 0);
export const shortHash = (hash = "") => hash.slice(0, 8);

/** A cost that is unset is unknown, which is not the same as none. */
export function dollars(value) {
  if (value === undefined) return "unknown";
  if (value > 0 && value < 0.0001) return "<$0.0001";
  const digits = {
    minimumFractionDigits: value && value < 0.01 ? 4 : 2,
    maximumFractionDigits: value < 0.1 ? 4 : 2,
  };
  return `$${value.toLocaleString("en", digits)}`;
}

export function duration(seconds = 0) {
  if (seconds > 0 && seconds < 0.001) return "<1 ms";
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 60) return `${seconds.toFixed(1)} s`;
  return roughly(seconds);
}

export function relative(at) {
  const seconds = Date.now() / 1000 - at;
  if (Math.abs(seconds) < 60) return seconds < -5 ? "in under a minute" : "just now";
  return seconds > 0 ? `${roughly(seconds)} ago` : `in ${roughly(-seconds)}`;
}

function roughly(seconds) {
  if (seconds < 3600) return `${Math.floor(seconds / 60)} min`;
  if (seconds < 86400) return `${Math.floor(seconds / 3600)} h`;
  return count(Math.floor(seconds / 86400), "day");
}

/** TURN_STATE_RUNNING is "running". */
export const word = (constant = "") => constant.split("_").pop().toLowerCase();

/** Spells out the characters that cannot be seen, or that reorder the text around them. Joiners stay. */
export function visible(text = "") {
  const spelt = (character) => `\\u{${character.codePointAt(0).toString(16)}}`;
  return text.replace(/(?![\n\t\u200c\u200d]|\r\n)[\p{Cc}\p{Cf}]/gu, spelt);
}
