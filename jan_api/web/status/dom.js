// Builds the page from nodes. A string always becomes text, never markup.

export const byId = (id) => document.getElementById(id);
export const set = (node, properties) => Object.assign(node, properties);

// The attributes that are not false, null or undefined.
export function having(node, attributes) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== false && value != null) node.setAttribute(name, value);
  }
  return node;
}

function fill(node, children) {
  for (const child of children.flat(Infinity)) if (child) node.append(child);
  return node;
}

// `selector` is a tag with any classes, such as "p.quiet".
export function html(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  return fill(having(document.createElement(tag), { class: classes.join(" ") || null }), children);
}

export function svg(tag, attributes, ...children) {
  return fill(having(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes), children);
}

// The gateway's messages mark commands and names with backticks.
export const prose = (text) => text.split("`").map((piece, index) => (index % 2 ? html("code", piece) : piece));
export const dotted = (...notes) => notes.filter(Boolean).join(" · ");
export const state = (tone, text) => html(tone ? `span.state.${tone}` : "span.state", text);
export const folded = (key, label, ...content) => having(html("details", html("summary", label), content), { "data-key": key });

export function meter(share, tone = "strong", from = 0) {
  const [x, width] = [from, share].map((part) => `${(100 * Math.min(part, 1)).toFixed(1)}%`);
  return svg("svg", { class: `meter ${tone}`, "aria-hidden": true }, svg("rect", { x, width, height: "100%", rx: 3 }));
}

export function table(kind, headings, ...bodies) {
  return html(`table.${kind}`, html("thead", html("tr", headings.map((heading) => html("th", heading)))), bodies);
}

// Changes only what differs, so that the focus, a press of the mouse and an open fold all outlast it.
// A panel that is marked `data-pauses` stands still while its text is selected, and says so.
export function show(target, ...children) {
  const part = typeof target === "string" ? byId(target) : target;
  if (!part.closest(".paused")) patch(part, fill(document.createDocumentFragment(), children));
}

export function pauseSelected() {
  const selection = getSelection();
  for (const panel of document.querySelectorAll("[data-pauses]")) {
    panel.classList.toggle("paused", !selection.isCollapsed && selection.containsNode(panel, true));
  }
}

const keyOf = (node) => node.dataset?.key;

function patch(part, fresh) {
  const wanted = [...fresh.childNodes];
  const keys = new Set(wanted.map(keyOf));
  const keyed = new Map([...part.children].filter(keyOf).map((child) => [keyOf(child), child]));
  for (const [key, child] of keyed) if (!keys.has(key)) child.remove();
  let here = part.firstChild;
  for (const child of wanted) {
    const isAlike = here && !keyOf(here) && here.nodeName === child.nodeName;
    const old = keyOf(child) ? keyed.get(keyOf(child)) : isAlike && here;
    if (old && old === here) here = here.nextSibling;
    else part.insertBefore(old || child, here);
    if (old && !old.isEqualNode(child)) update(old, child);
  }
  while (part.childNodes.length > wanted.length) part.lastChild.remove();
}

function update(node, fresh) {
  if (node.nodeType === Node.TEXT_NODE) return set(node, { data: fresh.data });
  for (const name of node.getAttributeNames()) if (name !== "open" && !fresh.hasAttribute(name)) node.removeAttribute(name);
  for (const { name, value } of fresh.attributes) node.setAttribute(name, value);
  patch(node, fresh);
}

// The page's address keeps what was chosen, for a reload or a bookmark.
export function remembered(name, value) {
  const chosen = new URLSearchParams(location.hash.slice(1));
  if (value === undefined) return chosen.get(name);
  chosen.set(name, value);
  history.replaceState(null, "", `#${chosen}`);
}

// A row of buttons of which one is pressed. `labels` has one for each value; the result's `value` says which.
export function choices(name, labels, usual, onChange) {
  const choice = { value: Object.hasOwn(labels, remembered(name)) ? remembered(name) : usual };
  const buttons = Object.entries(labels).map(([value, label]) => set(html("button", label), { value, onclick: () => press(value) }));
  const mark = () => buttons.forEach((button) => button.setAttribute("aria-pressed", button.value === choice.value));
  function press(value) {
    choice.value = value;
    remembered(name, value);
    getSelection().removeAllRanges();
    mark();
    onChange();
  }
  mark();
  byId(`${name}-choices`).append(...buttons);
  return choice;
}
