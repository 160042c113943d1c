// The tables of requests and of usage.

import { byId, dotted, having, html, meter, prose, set, show, table } from "./dom.js";
import { CLIENT_LEFT, age, compact, costOf, costOfCall, duration, moment, tally, tokensOf, toolCalls, whole } from "./format.js";
import { isLive, outcomeOf } from "./trace.js";

const ROWS_AT_FIRST = 8;

export function showRequests(status, { failuresOnly, expanded }) {
  const ended = failuresOnly ? status.failures : status.recent;
  const isOver = new Set(ended.map((call) => call.id));
  const live = failuresOnly ? [] : status.live.filter((call) => !isOver.has(call.id)).reverse();
  // Calls in flight never crowd out all of those that have ended.
  const liveShown = expanded ? live : live.slice(-ROWS_AT_FIRST / 2);
  const endedShown = expanded ? ended : ended.slice(0, ROWS_AT_FIRST - liveShown.length);
  const rows = [...liveShown, ...endedShown].map((call) => requestRows(call, status));
  const headings = ["Status", "Model", "Key", "Tokens", "Time", "When"];
  const nothing = failuresOnly ? "No request has failed." : "No requests yet. Connect a client below.";
  show("requests", rows.length ? table("requests", headings, rows) : html("p.empty", nothing));
  const queued = status.queue.reduce((sum, load) => sum + load.waiting, 0);
  show("in-flight", dotted(status.in_flight && `${whole(status.in_flight)} in flight`, queued && `${whole(queued)} of them queued`));
  const isWhole = rows.length === live.length + ended.length;
  set(byId("more"), { hidden: isWhole && !expanded, textContent: expanded ? "Show fewer" : "Show more" });
}

function requestRows(call, status) {
  const model = call.model_used || call.model_asked;
  const notes = dotted(
    status.places[call.model_used],
    !`/${model}`.endsWith(`/${call.model_asked}`) && call.model_asked,
    call.route,
    call.queued_ms && !call.is_queued && `queued ${duration(call.queued_ms)}`,
    toolCalls(call),
  );
  // A call that was free says nothing of it.
  const cost = call.cost_nanos !== 0 && costOfCall(call).replace("unknown", "cost unknown");
  const row = html(
    "tr",
    html("td", outcomeOf(call)),
    html("td", having(html("button.name", model || "no model"), { "aria-haspopup": "dialog" }), html("p.note", notes)),
    html("td", call.key_name || "–"),
    html("td", tokensOf(call) ? `${compact(call.input_tokens)} → ${compact(call.output_tokens)}` : "–", cost && html("p.note.cost", cost)),
    html("td", duration(call.duration_ms), call.first_token_ms !== null && html("p.note", `first ${duration(call.first_token_ms)}`)),
    html("td.quiet", isLive(call) ? "now" : `${age(status.now - call.ended_at)} ago`),
  );
  const lines = causes(call);
  const reason = lines.length > 0 && html("tr.reason", html("td"), having(html("td", lines), { colspan: 5 }));
  return having(html("tbody", row, reason), { "data-key": call.id });
}

// Why each attempt failed; and why the call did, unless that says no more.
function causes({ attempt_list: attempts, failure, status }) {
  const hasFailed = status >= 400 && status !== CLIENT_LEFT;
  const tries = attempts.filter((attempt) => attempt.failure && (hasFailed || attempt.failure !== failure));
  const lines = tally(tries.map((attempt) => (attempts.length > 1 ? `${attempt.member}: ` : "") + attempt.failure));
  const isSaid = tries.some((attempt) => failure.includes(attempt.failure) || attempt.failure.endsWith(failure));
  if (hasFailed && !isSaid) lines.push([failure, 1]);
  return lines.map(([text, times]) => html(hasFailed ? "p.failure" : "p.setback", prose(text), times > 1 && `, ${times} times`));
}

export function showUsage(usage, byModel) {
  const groups = byModel ? usage.models : usage.keys;
  const rows = groups.map((group) =>
    html(
      "tr",
      html(group.name ? "td.name" : "td.quiet", group.name || (byModel ? "no model" : "no valid key")),
      html("td", meter(tokensOf(group) / Math.max(1, tokensOf(usage.total)))),
      having(html("td", compact(tokensOf(group))), { title: whole(tokensOf(group)) }),
      html("td", group.input_tokens ? `${Math.round((100 * group.cached_tokens) / group.input_tokens)}%` : "–"),
      html("td", whole(group.requests)),
      html(group.errors ? "td" : "td.quiet", whole(group.errors)),
      html(group.cost_usd ? "td" : "td.quiet", costOf(group)),
    ),
  );
  const headings = [byModel ? "Model" : "Key", "Share of tokens", "Tokens", "Cached", "Requests", "Failed", "Cost"];
  const isWhole = groups.reduce((sum, group) => sum + group.requests, 0) === usage.total.requests;
  const period = `since ${moment(usage.since, { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit" })} UTC`;
  show("traffic-period", period);
  show("usage-period", period);
  show(
    "usage",
    rows.length ? table("usage", headings, html("tbody", rows)) : html("p.empty", "Nothing in this period."),
    !isWhole && html("p.empty", `These are the top ${rows.length}. `, prose("`jan-api usage` lists all.")),
  );
}
