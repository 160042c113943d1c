// One call in full, in a dialog that opens from its row. Its words are those of `jan-api trace`.

import { byId, dotted, folded, html, meter, prose, show, state } from "./dom.js";
import { CLIENT_LEFT, costOfCall, count, dollars, duration, indented, moment, tokensOf, toolCalls, whole } from "./format.js";
import { ask } from "./gateway.js";

// A shorter pause is the gateway's own work.
const NOTABLE_MS = 100;
const PRICED_BY = { provider: "as the provider reported", config: "at the config's price", public: "at the public price" };
const BODY_TITLES = {
  client_request: "From the client",
  upstream_request: "To the upstream",
  upstream_answer: "From the upstream",
  client_answer: "To the client",
};

const dialog = byId("trace");
// `call` outlasts its row. `bodies` is a list, an Error, or null until the gateway has answered.
const view = { status: null, call: null, bodies: null, turn: 0 };

export const isLive = (call) => "is_queued" in call;

export function outcomeOf(call) {
  if (call.is_queued) return state("warn", "queued");
  if (isLive(call)) return state("busy", call.first_token_ms === null ? "waiting" : "live");
  if (call.status === CLIENT_LEFT) return state(null, "left");
  return state(call.status < 400 ? "good" : "bad", call.status);
}

export function followTrace(status) {
  view.status = status;
  if (!dialog.open) return;
  const newest = listed(view.call.id);
  const hasJustEnded = isLive(view.call) && !(newest && isLive(newest));
  view.call = newest ?? view.call;
  // Bodies can be large, so they are read again only at a call's end, or if the gateway did not answer.
  if (view.bodies instanceof Error ? view.bodies.status !== 404 : hasJustEnded) load();
  draw();
}

export const closeTrace = () => dialog.close();

function listed(id) {
  const { recent, failures, live } = view.status;
  return [...recent, ...failures, ...live].find((call) => call.id === id);
}

async function load() {
  const turn = ++view.turn;
  const trace = await ask(`status/trace/${view.call.id}`);
  if (turn !== view.turn) return;
  if (trace instanceof Error) view.bodies = trace;
  else view.bodies = trace.bodies.map((body) => ({ ...body, text: indented(body.text) }));
  if (trace.in_flight === false) view.call = trace.call;
  draw();
}

const fields = (named) => html("dl", Object.entries(named).map(([name, value]) => value && [html("dt", name), html("dd", value)]));

function draw() {
  const { call } = view;
  const hasEnded = !isLive(call);
  const written = call.attempt_list.reduce((sum, attempt) => sum + attempt.cache_write_tokens, 0);
  const times = [
    `${duration(call.duration_ms)} ${hasEnded ? "in all" : "so far"}`,
    call.queued_ms && `${duration(call.queued_ms)} in the queue`,
    call.first_token_ms !== null && `first token at ${duration(call.first_token_ms)}`,
  ];
  show(
    "trace-body",
    html("div.line", html("p.name", call.model_asked || "no model"), outcomeOf(call)),
    call.failure && html("p.failure", prose(call.failure)),
    fields({
      Id: call.id,
      Began: `${moment(call.ended_at - call.duration_ms / 1000)} UTC`,
      Route: call.route + (call.stream ? ", streamed" : ""),
      Key: call.key_name,
      Time: dotted(...times),
      Tools: toolCalls(call),
      Tokens: hasEnded && tokens(call, written),
      Cost: hasEnded && costOfCall(call),
    }),
    call.attempt_list.map((attempt, index) => attemptPart(attempt, index + 1, call)),
    html("section", html("h3", "Bodies"), bodiesPart()),
  );
}

function tokens(used, written) {
  const cache = [used.cached_tokens && `${whole(used.cached_tokens)} cached`, written && `${whole(written)} written to the cache`].filter(Boolean);
  return tokensOf(used) && `${whole(used.input_tokens)} in${cache.length ? ` (${cache.join(", ")})` : ""} · ${whole(used.output_tokens)} out`;
}

function attemptPart(attempt, number, call) {
  const moments = {
    began: attempt.began_ms,
    sent: attempt.sent_ms >= attempt.began_ms + NOTABLE_MS ? attempt.sent_ms : null,
    "first token": attempt.first_token_ms,
    ended: attempt.ended_ms,
  };
  const [from, to] = [attempt.began_ms, attempt.ended_ms ?? call.duration_ms].map((ms) => ms / (call.duration_ms || 1));
  const cost = attempt.cost_nanos === null ? "unknown" : dollars(attempt.cost_nanos / 1e9);
  const how = dotted(view.status.places[attempt.member], attempt.dialect ? `spoken to in ${attempt.dialect}` : "nothing sent");
  return html(
    "section.attempt",
    html("div.line", html("h3", `Attempt ${number}`), html("span.note", how)),
    html("p.name", attempt.member),
    attempt.failure && html("p.failure", prose(attempt.failure)),
    meter(Math.max(to - from, 0.01), attempt.failure ? "bad" : "strong", Math.min(from, 0.99)),
    fields({
      Time: dotted(...Object.entries(moments).map(([name, ms]) => ms !== null && `${name} at ${duration(ms)}`)),
      Repairs: attempt.repairs.replaceAll(",", ", "),
      Dropped: attempt.dropped.replaceAll(",", ", "),
      Tokens: dotted(tokens(attempt, attempt.cache_write_tokens), attempt.is_estimate && "estimated"),
      Cost: (tokensOf(attempt) || attempt.cost_nanos) && dotted(cost, PRICED_BY[attempt.priced_by]),
    }),
  );
}

function bodiesPart() {
  const { bodies, status: { capture } } = view;
  if (!capture) return html("p.note", prose("Not kept. Set `server.capture` to see what was sent and answered."));
  if (!bodies) return html("p.note", "Loading…");
  if (bodies instanceof Error) return html("p.failure", prose(bodies.message));
  if (!bodies.length) return html("p.note", `Not among those of the last ${count(capture, "call")}.`);
  return bodies.map(({ kind, attempt, size, text }) => {
    const label = [BODY_TITLES[kind], attempt && `, attempt ${attempt}`, html("span.note", count(size, "byte"))];
    return folded(`${kind}-${attempt}`, label, html("pre", text));
  });
}

byId("requests").onclick = ({ target, detail }) => {
  const call = listed(target.closest("tbody")?.dataset.key);
  // Letting go after selecting text is a click too.
  if (!call || (detail && !getSelection().isCollapsed)) return;
  Object.assign(view, { call, bodies: null });
  byId("trace-body").classList.remove("paused");
  draw();
  dialog.showModal();
  load();
};

// No prompt stays in the page behind a closed dialog, or a lock.
dialog.onclose = () => {
  if (dialog.open) return;
  Object.assign(view, { bodies: null, turn: view.turn + 1 });
  byId("trace-body").replaceChildren();
};
