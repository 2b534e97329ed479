// Numbers for people to read. These match `units/show.rs`, which writes the rest of the same page.

// Like Rust, and unlike `toFixed`, this rounds an exact tie to the even digit.
function fixed(number, decimals) {
  const isTie = Math.abs(number * 2 ** (decimals + 1)) % 2 === 1;
  return (isTie ? (2 * Math.round((number * 10 ** decimals) / 2)) / 10 ** decimals : number).toFixed(decimals);
}

function rounded(number, digits = 3) {
  const decimals = number ? digits - 1 - Math.floor(Math.log10(Math.abs(number) * 1.0005)) : 0;
  return fixed(number, Math.min(Math.max(decimals, 0), 12));
}

function scaled(number, base, units, digits) {
  let power = 0;
  while (power + 1 < units.length && Math.abs(number) >= 999.5 * base ** power) power++;
  return (power === 0 && Number.isInteger(number) ? number : rounded(number / base ** power, digits)) + units[power];
}

// The unit of a long time, in seconds and by name; nothing under ten minutes.
const longUnit = (seconds) =>
  seconds >= 172800 ? [86400, " days"] : seconds >= 7200 ? [3600, " h"] : seconds >= 600 ? [60, " min"] : null;

const formats = {
  number: (number) => scaled(number, 1000, ["", "k", "M", "B", "T"]),
  count: (number) => number.toLocaleString("en"),
  bytes: (number) => scaled(number, 1024, [" B", " KiB", " MiB", " GiB", " TiB", " PiB"]),
  flopRate: (number) => scaled(number, 1000, [" ", " k", " M", " G", " T", " P", " E"]) + "FLOP/s",
  byteRate: (number) => scaled(number, 1000, [" ", " k", " M", " G", " T"]) + "B/s",
  percent: (number) => fixed(number * 100, 1) + "%",
  // A table draws a bar beside it.
  share: (number) => formats.percent(number),
  dollars: (number) =>
    "$" + (number >= 1000 ? formats.count(Math.round(number)) : number >= 0.1 ? fixed(number, 2) : rounded(number)),
  seconds(number, digits, unit = longUnit(number)) {
    if (!number) return "0";
    if (unit) return rounded(number / unit[0], digits) + unit[1];
    return scaled(number * 1e9, 1000, [" ns", " us", " ms", " s"], digits);
  },
};

// The ticks of an axis are exact, so they need no trailing zeros, except as cents.
const tickText = (text) =>
  text.startsWith("$") ? text.replace(/(\.\d\d\d*?)0+$/, "$1") : text.replace(/\.0+(?!\d)|(\.\d*?)0+(?!\d)/, "$1");
