// Requests to the gateway, with the key that this tab holds.

import { set } from "./dom.js";

const KEY = "jan-api key";
const TIMEOUT_MS = 10_000;

export const hasKey = () => sessionStorage.getItem(KEY) !== null;
export const keepKey = (key) => sessionStorage.setItem(KEY, key);
export const forgetKey = () => sessionStorage.removeItem(KEY);

// The answer, or an Error. That has a `status` only if the gateway itself refused.
export async function ask(path, body) {
  const headers = hasKey() ? { Authorization: `Bearer ${sessionStorage.getItem(KEY)}` } : {};
  const post = body && { method: "POST", body: JSON.stringify(body), headers: { ...headers, "Content-Type": "application/json" } };
  try {
    const reply = await fetch(path, { headers, ...post, signal: AbortSignal.timeout(TIMEOUT_MS) });
    const answer = await reply.json();
    return reply.ok ? answer : set(new Error(answer.error.message), { status: reply.status });
  } catch {
    return new Error("The gateway did not answer.");
  }
}
