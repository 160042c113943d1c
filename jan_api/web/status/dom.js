// Builds the page from nodes. A string always becomes text, never markup.

export const byId = (id) => document.getElementById(id);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat().filter((child) => child || child === 0));
  return node;
}

// `selector` is a tag with any classes, such as "p.quiet".
export function html(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  return fill(document.createElement(tag), classes.length ? { class: classes.join(" ") } : {}, children);
}

export function svg(tag, attributes, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

// The gateway's messages mark commands and names with backticks.
export const prose = (text) => text.split("`").map((piece, index) => (index % 2 ? html("code", piece) : piece));

export const set = (node, properties) => Object.assign(node, properties);

// Leaves a part alone if it is unchanged or someone is selecting its text, and keeps open what was open.
export function show(id, ...children) {
  const part = byId(id);
  const fresh = fill(part.cloneNode(), {}, children);
  const open = new Set([...part.querySelectorAll("details[open]")].map((details) => details.id));
  for (const details of fresh.querySelectorAll("details")) details.open = open.has(details.id);
  const selection = getSelection();
  const isBeingRead = !selection.isCollapsed && part.contains(selection.anchorNode);
  if (!isBeingRead && !part.isEqualNode(fresh)) part.replaceChildren(...fresh.childNodes);
}

// A row of buttons of which one is pressed. The result's `value` says which.
export function choices(id, labels, value, onChange) {
  const choice = { value };
  const buttons = labels.map((label) => set(html("button", label), { onclick: () => press(label) }));
  const mark = () => buttons.forEach((button, i) => button.setAttribute("aria-pressed", labels[i] === choice.value));
  function press(label) {
    choice.value = label;
    getSelection().removeAllRanges();
    mark();
    onChange();
  }
  mark();
  byId(id).append(...buttons);
  return choice;
}

export function table(kind, headings, rows) {
  const head = html("tr", headings.map((heading) => html("th", heading)));
  return html(`table.${kind}`, html("thead", head), html("tbody", rows));
}
