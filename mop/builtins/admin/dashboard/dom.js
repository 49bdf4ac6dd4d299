// Views are plain trees, which `patch` brings the page into line with. Text only ever becomes text nodes.

const SVG_TAGS = new Set(["svg", "path", "rect", "title"]);

// h("a.name.wide", { href, onclick }, ...children). The attributes may be left out.
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const attributes = rest[0]?.constructor === Object && !rest[0].tag ? { ...rest.shift() } : {};
  attributes.class = [...classes, attributes.class].filter(Boolean).join(" ") || null;
  const children = rest.flat(Infinity).filter((child) => child || child === 0);
  return { tag, attributes, children };
}

// Nodes are kept where they can be, so that a refresh disturbs no selection, scroll position or form.
export function patch(parent, views) {
  views.forEach((view, index) => {
    let node = parent.childNodes[index];
    if (!fits(node, view)) {
      const key = view.attributes?.key;
      const moved = key && [...parent.childNodes].slice(index).find((other) => fits(other, view));
      node = parent.insertBefore(moved || create(view), node ?? null);
    }
    if (view.tag) update(node, view);
    else if (node.data !== String(view)) node.data = view;
  });
  while (parent.childNodes.length > views.length) parent.lastChild.remove();
}

function fits(node, view) {
  if (!view.tag) return node?.nodeType === Node.TEXT_NODE;
  return node?.view?.tag === view.tag && node.view.attributes.key === view.attributes.key;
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
    if (name.startsWith("on")) node[name] = value;
    else if (value === null || value === undefined || value === false) node.removeAttribute(name);
    else node.setAttribute(name, value === true ? "" : value);
  }
  node.view = view;
  patch(node, view.children);
}
