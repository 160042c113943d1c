// Requests, tokens and latency over time. Pointing at a step shows its figures in place of the period's.

import { byId, html, svg } from "./dom.js";
import { compact, duration, moment, tokensOf, whole } from "./format.js";

const HEIGHT = 100;
const WIDTH = 600;
const CLOCK = { hour: "2-digit", minute: "2-digit" };
const STEP_NAMES = {
  "1h": CLOCK,
  "24h": CLOCK,
  "7d": { weekday: "short", ...CLOCK },
  "30d": { month: "short", day: "numeric", timeZone: "UTC" },
};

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
    title: "Mean latency",
    headline: (totals) => duration(totals.mean_duration_ms),
    format: duration,
    parts: [
      { name: "first token", tone: "strong", of: (t) => t.mean_first_token_ms },
      { name: "whole answer", tone: "second", of: (t) => t.mean_duration_ms },
    ],
  },
];

export function showCharts(usage) {
  const charts = byId("charts");
  const shown = JSON.stringify([usage.range, usage.series]);
  const isBeingRead = charts.querySelector(".pointed") && charts.dataset.range === usage.range;
  if (isBeingRead || shown === charts.shown) return;
  charts.shown = shown;
  charts.dataset.range = usage.range;
  charts.replaceChildren(...CHARTS.map((chart) => figure(chart, usage)));
}

function figure(chart, usage) {
  const { series } = usage;
  const nameOf = (step) => moment(step.name, STEP_NAMES[usage.range]);
  const heights = series.map((step) => chart.parts.map((part) => part.of(step) ?? 0));
  const peak = Math.max(...heights.map((step) => (chart.stacked ? step.reduce((a, b) => a + b) : Math.max(...step))));
  const top = roundUp(peak);
  const cursor = svg("rect", { class: "cursor", width: WIDTH / series.length, height: HEIGHT });
  const plot = svg(
    "svg",
    { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none", role: "img", "aria-label": `${chart.title} over time` },
    [0, HEIGHT / 2, HEIGHT].map((y) => svg("line", { x2: WIDTH, y1: y, y2: y })),
    cursor,
    chart.stacked ? bars(chart, heights, top) : chart.parts.map((part) => curve(part, series, top)),
  );
  const caption = html("figcaption", summary(chart, usage.total));
  plot.onpointermove = plot.onpointerdown = (event) => {
    const box = plot.getBoundingClientRect();
    const index = Math.floor(((event.clientX - box.left) / box.width) * series.length);
    if (!series[index]) return;
    plot.classList.add("pointed");
    cursor.setAttribute("x", (index * WIDTH) / series.length);
    caption.replaceChildren(...summary(chart, series[index], nameOf(series[index])));
  };
  plot.onpointerleave = () => {
    plot.classList.remove("pointed");
    caption.replaceChildren(...summary(chart, usage.total));
  };
  const ticks = [nameOf(series[0]), nameOf(series[series.length >> 1]), "now"];
  const scale = html("p.scale", peak ? chart.format(top) : "Nothing in this period");
  return html("figure.card", caption, scale, plot, html("p.axis", ticks.map((tick) => html("span", tick))));
}

function summary(chart, totals, when) {
  const legend = chart.parts.map((part) => html(`li.${part.tone}`, html("b", chart.format(part.of(totals))), ` ${part.name}`));
  return [
    html("h3", chart.title, when && ` · ${when}`),
    html("p.headline", chart.headline(totals)),
    html("ul.legend", legend),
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
  const unit = 10 ** Math.floor(Math.log10(Math.max(peak, 1)));
  return unit * [1, 2, 3, 4, 5, 6, 8, 10].find((factor) => unit * factor >= peak);
}
