// Build elements. Text only ever enters the page as text nodes, so a user's markup stays text.

const byId = (id) => document.getElementById(id);
const present = (children) => children.flat(Infinity).filter(Boolean);

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (value !== undefined) element.setAttribute(name, value);
  }
  element.append(...present(children));
  return element;
}

function html(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

function svg(tag, attributes = {}, ...children) {
  return fill(document.createElementNS(byId("canvas").namespaceURI, tag), attributes, children);
}

function replace(element, ...children) {
  element.replaceChildren(...present(children));
}

const classes = (...names) => present(names).join(" ");
const grouped = (number) => number.toLocaleString("en-US");
const counted = (count, noun) => `${grouped(count)} ${noun}${count === 1 ? "" : "s"}`;
const clamp = (value, low, high) => Math.min(high, Math.max(low, value));

function shorten(text, limit) {
  if (text.length <= limit) return text;
  const letters = [...text]; // never cut a surrogate pair in two
  const head = Math.floor(limit / 2);
  if (letters.length <= limit) return text;
  return `${letters.slice(0, head).join("")}…${letters.slice(head + 1 - limit).join("")}`;
}

function remember(map, key, make) {
  if (!map.has(key)) map.set(key, make());
  return map.get(key);
}
