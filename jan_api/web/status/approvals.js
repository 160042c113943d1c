// Tool calls that wait for a decision.

import { byId, html, set } from "./dom.js";
import { age } from "./format.js";

// When the list moves, a click that was meant for one call must not allow another.
const SETTLE_MS = 700;

export function showApprovals(status, settle) {
  const list = byId("waiting");
  const ids = status.approvals.map((call) => call.id).join();
  if (ids !== list.dataset.ids) {
    list.dataset.ids = ids;
    const shown = new Map([...list.children].map((item) => [item.dataset.id, item]));
    for (const call of status.approvals) {
      if (!shown.delete(call.id)) list.append(item(call, settle));
    }
    for (const settled of shown.values()) settled.remove();
    pause(list);
  }
  for (const call of status.approvals) {
    const waited = list.querySelector(`[data-id="${CSS.escape(call.id)}"] .waited`);
    waited.textContent = `waiting ${age(status.now - call.waiting_since)}`;
  }
  byId("approvals").hidden = !ids;
}

function pause(list) {
  const allowing = (disabled) => list.querySelectorAll(".primary").forEach((button) => set(button, { disabled }));
  allowing(true);
  clearTimeout(list.timer);
  list.timer = setTimeout(allowing, SETTLE_MS, false);
}

function item(call, settle) {
  const button = (selector, label, allow) => set(html(selector, label), { onclick: () => settle(call.id, allow) });
  const question = html("p", html("b", call.key_name), " asks to run ", html("b", `${call.server}/${call.tool}`));
  const element = html(
    "li",
    html("div.line", question, html("span.note.waited")),
    html("pre", call.argument_lines.join("\n") || "(no arguments)"),
    html("div.verdict", button("button", "Deny", false), button("button.primary", "Allow", true)),
  );
  element.dataset.id = call.id;
  return element;
}
