// Reading typed numbers: as they were meant, or not at all.
// The fields are text fields, because a browser's number field drops the keys that it does not know.

const DECIMAL = /^(\d+\.?\d*|\.\d+)(e[+-]?\d+)?$/i;
const DECIMAL_COMMA = /^\d*,\d+$/;
const THOUSANDS = /^[1-9]\d{0,2}([,\s_])\d{3}(\1\d{3})*$/;
const FRACTION = /^(\d+)\s*\/\s*(\d+)$/;

const withoutGroups = (text) => (THOUSANDS.test(text) ? text.replace(/\D/g, "") : text);

function refuse(label, text, advice) {
  throw new Error(`${label}: ${text ? `“${text}” cannot be read` : "it is empty"}. ${advice}`);
}

/** Read `0.5`, `0,5`, `1/2` or `5e-1`. `label` names the field in a refusal. */
export function readWeight(label, typed) {
  const text = typed.trim();
  if (text.includes("%")) {
    refuse(label, text, "Weights are relative, so 50 is half only if the rest add up to 50. Leave out the %.");
  }
  if (THOUSANDS.test(text) && DECIMAL_COMMA.test(text)) {
    refuse(label, text, `Write ${text.replace(",", "")} or ${text.replace(",", ".")}, whichever is meant.`);
  }
  const plain = DECIMAL_COMMA.test(text) ? text.replace(",", ".") : withoutGroups(text);
  const fraction = FRACTION.exec(text);
  const value = fraction ? fraction[1] / fraction[2] : DECIMAL.test(plain) ? Number(plain) : NaN;
  const hasVanished = value === 0 && /^[^e/]*[1-9]/i.test(text);
  if (!Number.isFinite(value) || hasVanished) refuse(label, text, "Write a number such as 2, 0.5 or 1/3, or 0 to pause.");
  return value;
}

/** Read `1000`, `1,000`, `1 000` or `1e3`. */
export function readWhole(label, typed, least = 0) {
  const text = typed.trim();
  const [, digits, decimals = "", power = 0] = /^(\d+)(?:(?:\.(\d+))?e\+?(\d+))?$/i.exec(withoutGroups(text)) ?? [];
  const value = decimals.length > power ? NaN : Number(`${digits}.${decimals}e${power}`);
  if (!Number.isSafeInteger(value) || value < least) {
    refuse(label, text, `Write a whole number from ${least} up, such as 1000.`);
  }
  return value;
}

/** Parse JSON so that a long id in a `where` keeps its digits, which a double would round. */
export const parseJson = (text) =>
  JSON.parse(text, (_, value, context) => {
    if (typeof value !== "number") return value;
    const source = context?.source ?? String(value);
    const isLong = /^-?\d+$/.test(source) && !Number.isSafeInteger(value);
    if (Number.isFinite(value) && !isLong) return value;
    if (!JSON.rawJSON) throw new Error(`this browser would round the number near ${source}`);
    return JSON.rawJSON(source);
  });
