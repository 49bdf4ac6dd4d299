// Views are plain trees, which `patch` brings the page into line with. Text only ever becomes text nodes.

const SVG_TAGS = new Set(["svg", "path", "g", "rect", "text", "title"]);

// h("a.name.wide", { href, onclick }, ...children). The attributes may be left out, and `class` may be a list.
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const attributes = rest[0]?.constructor === Object && !rest[0].tag ? { ...rest.shift() } : {};
  attributes.class = [...classes, attributes.class].flat().filter(Boolean).join(" ") || null;
  const children = rest.flat(Infinity).filter((child) => child || child === 0);
  return { tag, selector, attributes, children };
}

// A long name then wraps between its words.
export const breakable = (name, breaks = /(?<=[_/:])/) =>
  name.split(breaks).map((word, index) => [index > 0 && h("wbr"), word]);

export const stateWord = (tone, word) => h("span.state", { class: tone }, h("i.dot"), word);

// A view keeps the node with its key, or else the next with its selector, so that a refresh disturbs no
// selection, scroll position, focus or form.
export function patch(parent, views) {
  const spare = Map.groupBy(parent.childNodes, (node) => identity(node.view));
  const nodes = views.map((view) => spare.get(identity(view))?.shift() ?? create(view));
  for (const node of [...spare.values()].flat()) node.remove();
  let next = parent.firstChild;
  nodes.forEach((node, index) => {
    // Moving a node takes the focus from it, so its neighbours go round it instead.
    if (node === next || node.contains(document.activeElement)) next = node.nextSibling;
    else parent.insertBefore(node, next);
    const view = views[index];
    if (view.tag) update(node, view);
    else if (node.data !== String(view)) node.data = view;
  });
}

function identity(view) {
  if (!view?.tag) return "";
  return view.attributes.key === undefined ? view.selector : `${view.tag} ${view.attributes.key}`;
}

function create({ tag }) {
  if (!tag) return document.createTextNode("");
  return SVG_TAGS.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
}

function update(node, view) {
  const before = node.view?.attributes ?? {};
  for (const name of Object.keys({ ...before, ...view.attributes })) {
    const value = view.attributes[name];
    if (name === "key" || value === before[name]) continue;
    if (name === "open" && node.view) continue; // from then on, that is the reader's choice
    if (name.startsWith("on")) node[name] = value;
    else if (value === null || value === undefined || value === false) node.removeAttribute(name);
    else node.setAttribute(name, value === true ? "" : value);
  }
  node.view = view;
  patch(node, view.children);
}
