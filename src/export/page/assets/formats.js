// Numbers for people to read. These match `units/show.rs`, which writes the rest of the same page.

/**
 * Like Rust, and unlike `toFixed`, this rounds an exact tie to the even digit.
 * @param {number} number
 * @param {number} decimals
 */
function fixed(number, decimals) {
  const isTie = Math.abs(number * 2 ** (decimals + 1)) % 2 === 1;
  return (isTie ? (2 * Math.round((number * 10 ** decimals) / 2)) / 10 ** decimals : number).toFixed(decimals);
}

/** @param {number} number */
function rounded(number, digits = 3) {
  const decimals = number ? digits - 1 - Math.floor(Math.log10(Math.abs(number) * 1.0005)) : 0;
  return fixed(number, Math.min(Math.max(decimals, 0), 12));
}

/** @type {(number: number, base: number, units: string[], digits?: number) => string} */
function scaled(number, base, units, digits) {
  let power = 0;
  while (power + 1 < units.length && Math.abs(number) >= 999.5 * base ** power) power++;
  return (power === 0 && Number.isInteger(number) ? number : rounded(number / base ** power, digits)) + units[power];
}

/**
 * The unit of a long time, in seconds and by name; nothing under ten minutes.
 * @type {(seconds: number) => [number, string] | null}
 */
const longUnit = (seconds) =>
  seconds >= 172800 ? [86400, " days"] : seconds >= 7200 ? [3600, " h"] : seconds >= 600 ? [60, " min"] : null;

/** @type {(number: number, digits?: number) => string} */
const percent = (number) => `${fixed(number * 100, 1)}%`;
/** @type {(number: number, digits?: number) => string} */
const bytes = (number, digits) => scaled(number, 1024, [" B", " KiB", " MiB", " GiB", " TiB", " PiB"], digits);

/**
 * More `digits` tell close values apart.
 * @type {Record<Format, (number: number, digits?: number, unit?: [number, string] | null) => string>}
 */
const formats = {
  number: (number, digits) => scaled(number, 1000, ["", "k", "M", "B", "T"], digits),
  count: (number) => number.toLocaleString("en"),
  rank: (number) => String(number),
  bytes,
  // A table shows it in red.
  excess: bytes,
  flopRate: (number, digits) => `${scaled(number, 1000, [" ", " k", " M", " G", " T", " P", " E"], digits)}FLOP/s`,
  byteRate: (number, digits) => `${scaled(number, 1000, [" ", " k", " M", " G", " T"], digits)}B/s`,
  percent,
  // A table draws a bar beside it.
  share: percent,
  dollars(number, digits = 3) {
    if (digits > 3) return `$${rounded(number, digits)}`;
    if (number >= 1000) return `$${Math.round(number).toLocaleString("en")}`;
    return `$${number >= 0.1 ? fixed(number, 2) : rounded(number)}`;
  },
  seconds(number, digits, unit = longUnit(number)) {
    if (!number) return "0";
    if (unit) return rounded(number / unit[0], digits) + unit[1];
    return scaled(number * 1e9, 1000, [" ns", " us", " ms", " s"], digits);
  },
};

/**
 * The ticks of an axis are exact, so they need no trailing zeros, except as cents.
 * @param {string} text
 */
const tickText = (text) =>
  text.startsWith("$") ? text.replace(/(\.\d\d\d*?)0+$/, "$1") : text.replace(/\.0+(?!\d)|(\.\d*?)0+(?!\d)/, "$1");
