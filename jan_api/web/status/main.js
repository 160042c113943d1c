// Asks for the key, polls the gateway, and hands each part of the page its data.

import { clearApprovals, showApprovals } from "./approvals.js";
import { showCharts } from "./charts.js";
import { CLIENTS, showSnippets } from "./connect.js";
import { byId, choices, dotted, html, pauseSelected, prose, remembered, show, state } from "./dom.js";
import { age, count } from "./format.js";
import { ask, forgetKey, hasKey, keepKey } from "./gateway.js";
import { showParts } from "./parts.js";
import { closeTrace, followTrace } from "./trace.js";
import { showRequests, showUsage } from "./traffic.js";

const POLL_MS = 2000;
const HIDDEN_POLL_MS = 10_000;
const TITLE = "jan-api status";
const RANGES = { "1h": "1h", "24h": "24h", "7d": "7d", "30d": "30d", today: "Today", month: "This month" };

const main = document.querySelector("main");
const view = { status: null, heardAt: 0, expanded: false, turn: 0, timer: null };
const range = choices("range", RANGES, "24h", poll);
const filter = choices("show", { all: "All", failures: "Failures" }, "all", render);
const grouping = choices("by", { key: "By key", model: "By model" }, "key", render);
const client = choices("client", Object.fromEntries(Object.entries(CLIENTS).map(([name, it]) => [name, it.label])), "curl", render);

async function poll() {
  clearTimeout(view.timer);
  const turn = ++view.turn;
  const answer = await ask(`status/data?range=${range.value}`);
  if (turn !== view.turn) return;
  if (answer.status === 401 || answer.status === 403) return askForKey(answer);
  view.timer = setTimeout(poll, document.hidden ? HIDDEN_POLL_MS : POLL_MS);
  main.classList.toggle("stale", answer instanceof Error);
  if (answer instanceof Error) return showSilence(answer);
  Object.assign(view, { status: answer, heardAt: Date.now() });
  showHealth(answer);
  showApprovals(answer);
  followTrace(answer);
  render();
}

function askForKey(refusal) {
  const hadKey = hasKey();
  forgetKey();
  view.status = null;
  main.hidden = byId("lock").hidden = true;
  byId("unlock").hidden = false;
  document.title = TITLE;
  clearApprovals();
  closeTrace();
  show("health");
  show("facts");
  show("refusal", refusal.status === 403 ? prose(refusal.message) : hadKey && "That key was not accepted.");
  byId("key").focus();
}

function showHealth(status) {
  main.hidden = false;
  byId("unlock").hidden = true;
  byId("lock").hidden = !hasKey();
  document.title = `${status.approvals.length ? `(${status.approvals.length}) ` : ""}${TITLE}`;
  show("health", state(status.health.tone, status.health.summary));
  show("facts", dotted(`version ${status.version}`, `up ${age(status.now - status.started_at)}`, count(status.workers, "worker")));
  const kept = `The prompts and answers of the last ${count(status.capture, "call")}${status.workers > 1 ? " of each worker" : ""} are in memory, for admins to read.`;
  show("capture", status.capture && [state("warn", "Capture is on."), ` ${kept}`]);
  show("problems", status.problems.map((problem) => html("p.notice", prose(problem))));
}

function showSilence(error) {
  show("health", state("bad", "Not answering"));
  const since = view.status && `last heard from ${age((Date.now() - view.heardAt) / 1000)} ago`;
  show("facts", error.status ? error.message : since);
}

function render() {
  const { status } = view;
  if (!status) return;
  pauseSelected();
  showCharts(status);
  showRequests(status, { failuresOnly: filter.value === "failures", expanded: view.expanded });
  showUsage(status.usage, grouping.value === "model");
  showParts(status);
  showSnippets(status, client.value);
}

byId("unlock").onsubmit = (event) => {
  event.preventDefault();
  const key = byId("key").value.trim();
  byId("key").value = "";
  // `fetch` would throw on such a header, which would look like a gateway that is down.
  if (!/^[ -~]+$/.test(key)) return show("refusal", "That is not a key: it holds characters that no key has.");
  keepKey(key);
  poll();
};
byId("lock").onclick = () => {
  forgetKey();
  location.reload();
};
byId("more").onclick = () => {
  view.expanded = !view.expanded;
  getSelection().removeAllRanges();
  render();
};
byId("model").onchange = ({ target }) => {
  remembered("model", target.value);
  render();
};
document.addEventListener("selectionchange", () => {
  const wasPaused = document.querySelector(".paused");
  pauseSelected();
  if (wasPaused && getSelection().isCollapsed) render();
});
document.addEventListener("visibilitychange", () => view.status && !document.hidden && poll());
poll();
