// Numbers, times and outcomes as the page words them.

const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const DEEPEST_INDENT = 12;

export const CLIENT_LEFT = 499;
export const VERDICTS = {
  allowed: { tone: "good", words: "allowed" },
  denied: { tone: "bad", words: "denied" },
  timed_out: { tone: "warn", words: "timed out" },
  withdrawn: { tone: null, words: "withdrawn" },
};

export const whole = (number) => number.toLocaleString("en");
export const compact = (number) => COMPACT.format(number);
export const count = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;
export const tokensOf = (totals) => totals.input_tokens + totals.output_tokens;

// As the commands write it: with enough places for three digits of a small amount, and the same rounding.
export function dollars(usd) {
  const places = Math.min(Math.max(12 - String(Math.round(usd * 1e9)).length, 2), 9);
  const options = { style: "currency", currency: "USD", maximumFractionDigits: places, roundingMode: "halfEven" };
  return new Intl.NumberFormat("en", options).format(usd.toFixed(80));
}

// A plus marks a sum that leaves out tokens whose price is unknown.
export const costOf = ({ cost_usd: usd, unpriced_tokens: unpriced }) => (usd === null ? "unknown" : dollars(usd) + (unpriced ? "+" : ""));

export function costOfCall(call) {
  return costOf({ cost_usd: call.cost_nanos && call.cost_nanos / 1e9, unpriced_tokens: tokensOf(call) - call.priced_tokens });
}

// Each distinct text once, with the number of times that it came.
export function tally(texts) {
  const times = new Map();
  for (const text of texts) times.set(text, (times.get(text) ?? 0) + 1);
  return [...times];
}

export function toolCalls({ tool_calls: calls, approvals }) {
  const verdicts = tally(approvals?.split(",") ?? []).map(([verdict, times]) => `${times} ${VERDICTS[verdict].words}`);
  return calls && [count(calls, "tool call"), ...verdicts].join(", ");
}

// Only white space changes: JSON.stringify would round long numbers, and reorder or merge keys.
export function indented(text) {
  try {
    JSON.parse(text);
  } catch {
    return text;
  }
  let depth = 0;
  const newLine = () => `\n${"  ".repeat(Math.min(depth, DEEPEST_INDENT))}`;
  return text.replace(/"[^"\\]*(?:\\.[^"\\]*)*"|\{\}|\[\]|[{}[\],:]|\s+/g, (token) => {
    if (token === "{" || token === "[") depth += 1;
    if (token === "}" || token === "]") depth -= 1;
    if (["{", "[", ","].includes(token)) return token + newLine();
    if (["}", "]"].includes(token)) return newLine() + token;
    return token === ":" ? ": " : token.trim();
  });
}

export function duration(ms) {
  if (ms === null) return "–";
  if (ms < 999.5) return `${Math.round(ms)} ms`;
  return ms < 100_000 ? `${(ms / 1000).toFixed(1)} s` : age(ms / 1000);
}

export function age(seconds) {
  if (seconds < 60) return `${Math.max(0, Math.floor(seconds))} s`;
  if (seconds < 7200) return `${Math.floor(seconds / 60)} min`;
  return seconds < 172_800 ? `${Math.floor(seconds / 3600)} h` : `${Math.floor(seconds / 86_400)} days`;
}

// In UTC, like the log, `jan-api usage`, daily limits and budgets.
export function moment(seconds, options = { dateStyle: "medium", timeStyle: "medium" }) {
  return new Date(seconds * 1000).toLocaleString("en", { hourCycle: "h23", timeZone: "UTC", ...options });
}
