// Makes a node equal to another by changing only what differs, so focus and selections stay.
export function patch(node, model) {
  if (node.nodeType !== Node.ELEMENT_NODE) {
    if (node.data !== model.data) node.data = model.data;
  } else if (!node.isEqualNode(model)) {
    patchAttributes(node, model);
    patchChildren(node, model);
  }
}

function patchAttributes(node, model) {
  for (const name of node.getAttributeNames()) {
    if (!model.hasAttribute(name)) node.removeAttribute(name);
  }
  for (const { name, value } of model.attributes) {
    if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
}

// Children pair up by id, and those without one in order. An element that stays is never moved.
function patchChildren(node, model) {
  const key = (child) => `${child.nodeName}#${child.id ?? ""}`;
  const wanted = new Set([...model.childNodes].map(key));
  for (const child of [...node.childNodes]) if (!wanted.has(key(child))) child.remove();
  let next = node.firstChild;
  for (const child of [...model.childNodes]) {
    // Text gives way to the element that follows it.
    if (child.nodeType === Node.ELEMENT_NODE) {
      while (next?.nodeType === Node.TEXT_NODE) next = remove(next);
    }
    if (next && key(next) === key(child)) {
      patch(next, child);
      next = next.nextSibling;
    } else {
      node.insertBefore(child, next);
    }
  }
  while (next) next = remove(next);
}

// Gives the node that came after it.
function remove(node) {
  const next = node.nextSibling;
  node.remove();
  return next;
}
