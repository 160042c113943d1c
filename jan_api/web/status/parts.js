// What the gateway is made of: its queue, budgets, upstreams, models and MCP servers.

import { byId, dotted, folded, html, meter, prose, show, state } from "./dom.js";
import { count, dollars, moment } from "./format.js";

const AT_FIRST = 6;
const NEARLY_SPENT = 0.8;
const TONES = {
  up: "good",
  loaded: "good",
  starting: "busy",
  loading: "busy",
  connecting: "busy",
  cooling: "warn",
  failing: "warn",
  down: "bad",
  failed: "bad",
};

export function showParts(status) {
  const upstreams = [
    ...status.engines.map((engine) => entry(engine, ["managed", "local", count(engine.models.length, "model")])),
    ...status.providers.map((provider) =>
      entry(provider, [provider.kind !== "generic" && provider.kind, place(provider.hosted), count(provider.models, "model"), provider.in_flight && `${provider.in_flight} in flight`]),
    ),
  ];
  showIfAny("queue", status.queue.map(load));
  showIfAny("budgets", status.budgets.toSorted((a, b) => shareSpent(b) - shareSpent(a)).map(budget), shortList);
  show("upstreams", list(upstreams, "None yet. Add a provider or an engine to the config."));
  show("models", models(status));
  showIfAny("tools", status.tool_servers.map(toolServer));
}

function showIfAny(id, entries, asList = list) {
  byId(id).closest(".card").hidden = !entries.length;
  show(id, asList(entries));
}

const place = (isHosted) => (isHosted ? "hosted" : "local");
const list = (entries, nothing) => (entries.length ? html("ul.list", entries) : html("p.empty", nothing));

function shortList(entries, nothing) {
  const rest = entries.slice(AT_FIRST);
  return [list(entries.slice(0, AT_FIRST), nothing), rest.length > 0 && folded("rest", `${rest.length} more`, list(rest))];
}

// A budget of nothing is spent from the start.
const shareSpent = ({ spent_usd: spent, limit_usd: limit }) => (limit ? spent / limit : 1);

function budget(it) {
  const [share, isKnown] = [shareSpent(it), it.spent_usd !== null];
  const amounts = `${isKnown ? dollars(it.spent_usd) : "unknown"} of ${dollars(it.limit_usd)}`;
  const period = it.per === "day" ? "today" : `until ${moment(it.resets_at, { month: "short", day: "numeric" })}`;
  let tone = share < NEARLY_SPENT ? "strong" : "warn";
  if (share >= 1) tone = "bad";
  const head = html("div.line", html("p.name", it.name), html("span.amount", amounts));
  return html("li", head, html("p.note", dotted(it.kind, period, share >= 1 && "used up")), isKnown && meter(share, tone));
}

function load({ model, slots, running, waiting }) {
  const use = slots ? `${running} of ${count(slots, "slot")} in use` : `${running} running`;
  const head = html("div.line", html("p.name", model), waiting > 0 && state("warn", `${waiting} queued`));
  return html("li", head, html("p.note", use), slots && meter(running / slots));
}

function entry(part, notes, extra) {
  return html(
    "li",
    html("div.line", html("p.name", part.name), state(TONES[part.state], part.state)),
    html("p.note", dotted(...notes)),
    part.problem && html("p.failure", prose(part.problem)),
    extra,
  );
}

function toolServer(server) {
  const names = html("ul.tags", server.tools.map((tool) => html("li", tool)));
  const tools = server.tools.length > 0 && folded(`tools-of-${server.name}`, count(server.tools.length, "tool"), names);
  return entry(server, [server.transport], tools);
}

// Local models that are loaded, loading or broken come first.
function models(status) {
  const local = new Map(status.engines.flatMap((engine) => engine.models.map((model) => [model.id, model])));
  const isActive = (model) => Number(Boolean(TONES[local.get(model.id)?.state]));
  const entries = status.models.toSorted((a, b) => isActive(b) - isActive(a)).map((model) => modelEntry(model, local.get(model.id)));
  return shortList(entries, "No model is available.");
}

function modelEntry({ id, owned_by, is_empty: isEmpty, is_hosted: isHosted, context_window: size }, local) {
  // Windows come in round thousands, or in multiples of 1,024.
  const context = size && `${size < 1000 ? size : `${Math.round(size / (size % 1000 ? 1024 : 1000))}K`} context`;
  if (local) return entry({ ...local, name: id }, [owned_by, "local", context]);
  return html("li", html("div.line", html("p.name", id), html("span.note", isEmpty ? "no members" : dotted(place(isHosted), context))));
}
