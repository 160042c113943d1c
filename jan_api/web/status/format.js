// Numbers, times and outcomes as the page words them.

const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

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
