// One call in full, in a dialog that opens from its row.

import { byId, dotted, html, prose, show, state, svg } from "./dom.js";
import { CLIENT_LEFT, duration, moment, whole } from "./format.js";

const dialog = byId("trace");
const view = { status: null, id: null };

export function outcomeOf(call) {
  if (call.is_queued) return state("warn", "queued");
  if ("is_queued" in call) return state("busy", call.first_token_ms === null ? "waiting" : "live");
  if (call.status === CLIENT_LEFT) return state(null, "left");
  return state(call.status < 400 ? "good" : "bad", call.status);
}

export function followTrace(status) {
  view.status = status;
  if (dialog.open) draw();
}

export function closeTrace() {
  dialog.close();
  byId("trace-body").replaceChildren();
}

function draw() {
  const { recent, failures, live } = view.status;
  const call = [...recent, ...failures, ...live].find(({ id }) => id === view.id);
  if (!call) return;
  show(
    "trace-body",
    html("div.line", html("p.name", call.model_asked || "no model"), outcomeOf(call)),
    html("p.note", dotted(call.route, call.key_name, `${moment(call.ended_at)} UTC`, call.id)),
    call.failure && html("p.failure", prose(call.failure)),
    html("ol.list", call.attempt_list.map((attempt) => attemptEntry(attempt, call))),
  );
}

function attemptEntry(attempt, call) {
  const ended = attempt.ended_ms ?? call.duration_ms;
  const tokens = `${whole(attempt.input_tokens)} in, ${whole(attempt.output_tokens)} out`;
  return html(
    "li",
    html("div.line", html("p.name", attempt.member), html("span.note", duration(ended - attempt.began_ms))),
    html("p.note", dotted(view.status.places[attempt.member], attempt.dialect, tokens)),
    attempt.failure && html("p.failure", prose(attempt.failure)),
  );
}

byId("requests").onclick = ({ target, detail }) => {
  const id = target.closest("tbody")?.dataset.key;
  // Letting go after selecting text is a click too.
  if (!id || (detail && !getSelection().isCollapsed)) return;
  view.id = id;
  draw();
  dialog.showModal();
};
