// Tool calls that wait for a decision. A press must settle only the call that it was aimed at, so:
// - nothing that comes and goes stands above the list, and new calls join at its end;
// - a settled call keeps its place, its size and the focus until no call waits;
// - buttons that have just appeared, been uncovered or been moved by anything but scrolling, do not count a press.

import { byId, having, html, prose, set, show, state } from "./dom.js";
import { VERDICTS, age } from "./format.js";
import { ask } from "./gateway.js";

const STILL_MS = 700;
const LINGER_MS = 30_000;
// What leads a line of arguments: a name, a list's dash, or the bar before a line of a text.
const LEAD = /^ *(?:│ \s*|- ?|(?:"(?:[^"\\]|\\.)*"|[\w-]+): ?)/;

const cards = new Map();
let lastWaitedAt = 0;
let frame = 0;

class Card {
  // `isListed`: the gateway last said that it waits. `settled`: its verdict, once that is known.
  isListed = true;
  isSending = false;
  settled = null;
  refusal = "";
  waited = 0;
  movedAt = performance.now();

  constructor(call) {
    this.id = call.id;
    const button = (selector, label, allow) => set(html(selector, label), { onclick: () => this.press(allow) });
    const question = html("p", html("b", call.key_name), " asks to run ", html("b", `${call.server}/${call.tool}`));
    this.outcome = having(html("p.outcome"), { "aria-live": "off" });
    this.buttons = html("div.verdict", button("button", "Deny", false), button("button.primary", "Allow", true));
    const lines = call.argument_lines.length ? call.argument_lines.map(argumentLine) : "(no arguments)";
    this.element = html("li", question, html("div.arguments", lines), this.outcome, this.buttons);
    having(this.element, { "data-id": call.id, role: "group", "aria-label": question.textContent });
  }

  get isWaiting() {
    return this.isListed && !this.settled;
  }

  get isStill() {
    return performance.now() - this.movedAt >= STILL_MS;
  }

  // Scrolling moves the buttons on the screen too, but leaves the layout as it was.
  measure() {
    const { x, y } = this.buttons.getBoundingClientRect();
    const onScreen = [x, y].map(Math.round).join();
    const layout = [this.buttons.offsetLeft, this.buttons.offsetTop, document.documentElement.scrollHeight].join();
    if (onScreen !== this.onScreen && layout !== this.layout) this.movedAt = performance.now();
    // The second half of a double click on the dialog's Close would land on whatever lay behind it.
    if (byId("trace").open) this.movedAt = performance.now();
    Object.assign(this, { onScreen, layout });
  }

  // With `disabled`, a button would lose the focus.
  arm() {
    const isOff = String(!this.isWaiting || this.isSending || !this.isStill);
    for (const button of this.buttons.children) if (button.ariaDisabled !== isOff) button.ariaDisabled = isOff;
  }

  async press(allow) {
    if (!this.isWaiting || this.isSending) return;
    this.measure();
    this.outcome.ariaLive = "polite";
    this.refusal = this.isStill ? "" : "This had just moved. Check it, and press again.";
    if (!this.refusal) {
      this.isSending = true;
      this.draw();
      const answer = await ask(`approvals/${encodeURIComponent(this.id)}`, { allow });
      this.isSending = false;
      if (!(answer instanceof Error)) this.settled ??= { verdict: allow ? "allowed" : "denied" };
      else this.refusal = answer.status ? answer.message : `${answer.message} The call may still be waiting; try again.`;
    }
    this.draw();
  }

  draw() {
    this.element.classList.toggle("settled", !this.isWaiting);
    show(this.outcome, this.words());
    this.arm();
  }

  words() {
    if (this.settled) {
      const { tone, words } = VERDICTS[this.settled.verdict];
      return state(tone, `${words[0].toUpperCase()}${words.slice(1)}${this.settled.by ? ` by ${this.settled.by}` : ""}`);
    }
    if (!this.isListed) return state(null, "No longer waiting");
    if (this.refusal) return html("span.failure", prose(this.refusal));
    return html("span.quiet", this.isSending ? "Sending…" : `Waiting ${age(this.waited)}`);
  }
}

// A value has its own direction, so Hebrew reads from the right and cannot swap places with its name.
function argumentLine(line) {
  const lead = line.match(LEAD)?.[0] ?? "";
  return html("p", html("span.quiet", lead), html("bdi", line.slice(lead.length)));
}

export function showApprovals({ approvals, settled, now }) {
  for (const card of cards.values()) card.isListed = false;
  for (const call of approvals) {
    if (!cards.has(call.id)) byId("waiting").append(cards.set(call.id, new Card(call)).get(call.id).element);
    set(cards.get(call.id), { isListed: true, waited: now - call.waiting_since });
  }
  for (const one of settled) if (cards.has(one.id)) cards.get(one.id).settled = one;
  for (const card of cards.values()) card.draw();
  const isInUse = approvals.length || byId("approvals").matches(":hover, :has(:focus-visible)");
  if (isInUse) lastWaitedAt = performance.now();
  if (performance.now() - lastWaitedAt > LINGER_MS) clearApprovals();
  show("waiting-count", approvals.length ? `${approvals.length} waiting` : "none waiting");
  byId("approvals").classList.toggle("calling", approvals.length > 0);
  byId("approvals").hidden = !cards.size;
  watch();
}

export function clearApprovals(keeps = () => false) {
  for (const card of cards.values()) if (!keeps(card) && cards.delete(card.id)) card.element.remove();
  byId("approvals").hidden = !cards.size;
}

function watch() {
  cancelAnimationFrame(frame);
  const waiting = [...cards.values()].filter((card) => card.isWaiting);
  for (const card of waiting) card.measure();
  for (const card of waiting) card.arm();
  byId("clear").classList.toggle("absent", waiting.length === cards.size);
  if (waiting.length) frame = requestAnimationFrame(watch);
}

byId("clear").onclick = () => clearApprovals((card) => card.isWaiting);
