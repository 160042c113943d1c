// Traffic over time. Picking a step, by mouse, touch or arrow key, shows its figures in place of the period's.

import { byId, having, html, pauseSelected, show, svg } from "./dom.js";
import { compact, costOf, dollars, duration, moment, tokensOf, whole } from "./format.js";

const HEIGHT = 100;
const WIDTH = 600;
const CLOCK = { hour: "2-digit", minute: "2-digit" };
const DATE = { month: "short", day: "numeric" };
const STEP_NAMES = { "1h": CLOCK, today: CLOCK, "24h": CLOCK, "7d": { ...DATE, ...CLOCK }, month: DATE, "30d": DATE };

const CHARTS = [
  {
    title: "Requests",
    headline: (totals) => whole(totals.requests),
    format: whole,
    stacked: true,
    parts: [
      { name: "answered", tone: "strong", of: (t) => t.requests - t.errors - t.cancelled },
      { name: "cancelled", tone: "faint", of: (t) => t.cancelled },
      { name: "failed", tone: "bad", of: (t) => t.errors },
    ],
  },
  {
    title: "Tokens",
    headline: (totals) => compact(tokensOf(totals)),
    format: compact,
    stacked: true,
    parts: [
      { name: "cached", tone: "faint", of: (t) => t.cached_tokens },
      { name: "new input", tone: "strong", of: (t) => Math.max(0, t.input_tokens - t.cached_tokens) },
      { name: "output", tone: "second", of: (t) => t.output_tokens },
    ],
  },
  {
    title: "Cost",
    headline: costOf,
    format: dollars,
    stacked: true,
    parts: [{ tone: "strong", of: (t) => t.cost_usd }],
    note({ unpriced_tokens: unpriced, cost_usd: usd, requests }) {
      if (unpriced) return [html("b", compact(unpriced)), " tokens have no known price"];
      return usd && requests && [html("b", dollars(usd / requests)), " a request, on average"];
    },
  },
  {
    title: "Mean latency",
    headline: (totals) => duration(totals.mean_duration_ms),
    format: duration,
    parts: [
      { name: "first token", tone: "strong", of: (t) => t.mean_first_token_ms },
      { name: "whole answer", tone: "second", of: (t) => t.mean_duration_ms },
    ],
  },
];

// `picked` is the start of a step, which is the same in every chart.
const view = { usage: null, now: 0, picked: null };

export function showCharts({ usage, now }) {
  if (usage.range !== view.usage?.range) view.picked = null;
  Object.assign(view, { usage, now });
  draw();
}

const pickedIndex = () => view.usage.series.findIndex((step) => step.name === view.picked);
const presentIndex = () => view.usage.series.findLastIndex((step) => step.name <= view.now);
const nameOf = (step) => moment(Math.max(step.name, view.usage.since), STEP_NAMES[view.usage.range]);

function draw() {
  pauseSelected();
  show("charts", CHARTS.map(figure));
}

function figure(chart) {
  const { series, total } = view.usage;
  const index = pickedIndex();
  const heights = series.map((step) => chart.parts.map((part) => part.of(step) ?? 0));
  const peak = Math.max(...heights.map((step) => (chart.stacked ? step.reduce((a, b) => a + b) : Math.max(...step))));
  const top = roundUp(peak);
  const slot = WIDTH / series.length;
  const plot = svg(
    "svg",
    { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none", "aria-hidden": true },
    [0, HEIGHT / 2, HEIGHT].map((y) => svg("line", { x2: WIDTH, y1: y, y2: y })),
    svg("rect", { class: "cursor", x: index * slot, width: index < 0 ? 0 : slot, height: HEIGHT }),
    chart.stacked ? bars(chart, heights, top) : chart.parts.map((part) => curve(part, series, top)),
  );
  const [totals, when] = index < 0 ? [total, ""] : [series[index], `${nameOf(series[index])} UTC`];
  const slider = having(html("div.plot", plot), {
    role: "slider",
    tabindex: 0,
    "aria-label": `${chart.title} over time`,
    "aria-valuemax": presentIndex(),
    "aria-valuenow": index < 0 ? presentIndex() : index,
    "aria-valuetext": `${when || "In all"}: ${chart.headline(totals)}`,
  });
  const last = presentIndex() === series.length - 1 ? "now" : nameOf(series.at(-1));
  const ticks = [nameOf(series[0]), last].map((tick) => html("span", tick));
  const scale = html("p.scale", peak ? chart.format(top) : !total.requests && "Nothing in this period");
  return html("figure.card", html("figcaption", summary(chart, totals, when)), scale, slider, html("p.axis", ticks));
}

function pick(index) {
  const picked = index === null ? null : view.usage.series[Math.max(0, Math.min(index, presentIndex()))].name;
  if (picked === view.picked) return;
  view.picked = picked;
  draw();
}

function onPointer(event) {
  const box = event.target.closest(".plot")?.getBoundingClientRect();
  pick(box ? Math.floor(((event.clientX - box.left) / box.width) * view.usage.series.length) : null);
}

function onKey(event) {
  const from = pickedIndex() < 0 ? presentIndex() + 1 : pickedIndex();
  const moves = { ArrowLeft: from - 1, ArrowRight: from + 1, Home: 0, End: Infinity, Escape: null };
  if (!(event.key in moves) || event.altKey || event.metaKey) return;
  event.preventDefault();
  pick(moves[event.key]);
}

function summary(chart, totals, when) {
  const named = chart.parts.filter((part) => part.name);
  const legend = named.map((part) => html(`li.${part.tone}`, html("b", chart.format(part.of(totals))), ` ${part.name}`));
  return [
    html("h3", chart.title, html("span", when)),
    html("p.headline", chart.headline(totals)),
    chart.note ? html("div.legend", html("p", chart.note(totals))) : html("ul.legend", legend),
  ];
}

function bars(chart, heights, top) {
  const slot = WIDTH / heights.length;
  return heights.flatMap((step, index) => {
    let y = HEIGHT;
    return step.map((value, part) => {
      const height = (value / top) * HEIGHT;
      y -= height;
      return svg("rect", { class: chart.parts[part].tone, x: slot * (index + 0.16), width: slot * 0.68, y, height });
    });
  });
}

// A step without calls is a gap in the line, and a step between two gaps is a dash.
function curve(part, series, top) {
  const values = series.map(part.of);
  const isKnown = (index) => typeof values[index] === "number";
  const moves = values.map((value, index) => {
    if (value === null) return "";
    const [x, y] = [((index + 0.5) * WIDTH) / values.length, HEIGHT - (value / top) * HEIGHT];
    if (isKnown(index - 1)) return `L${x} ${y}`;
    return isKnown(index + 1) ? `M${x} ${y}` : `M${x - 5} ${y}h10`;
  });
  return svg("path", { class: part.tone, d: moves.join("") });
}

function roundUp(peak) {
  const unit = 10 ** Math.floor(Math.log10(peak || 1));
  return unit * [1, 2, 3, 4, 5, 6, 8, 10].find((factor) => unit * factor >= peak);
}

const charts = byId("charts");
charts.onpointermove = onPointer;
charts.onkeydown = onKey;
// A finger leaves as soon as it lifts, so its step stays until the next touch.
charts.onpointerleave = (event) => event.pointerType === "mouse" && pick(null);
charts.onpointercancel = () => pick(null);
charts.addEventListener("focusout", (event) => charts.contains(event.relatedTarget) || pick(null));
document.addEventListener("pointerdown", onPointer);
