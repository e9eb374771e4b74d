// Makes one DOM tree equal to another by changing only what differs. A node that stays keeps its
// selection, focus, scroll position and expanded state.

/** Returns the nodes that have the focus or an end of the selection. */
export function listPinnedNodes() {
  const selection = getSelection();
  const selected = selection && !selection.isCollapsed ? [selection.anchorNode, selection.focusNode] : [];
  return [document.activeElement, ...selected].filter((node) => node !== null);
}

/**
 * @param {Node} current
 * @param {Node} next Its descendants can be moved into `current`.
 * @param {Node[]} pinnedNodes Moving a node clears its state, so their siblings are moved instead.
 */
export function patchNode(current, next, pinnedNodes) {
  if (current.isEqualNode(next)) return;
  if (current instanceof Element && next instanceof Element) {
    patchAttributes(current, next);
    patchChildren(current, next, pinnedNodes);
  } else {
    current.nodeValue = next.nodeValue;
  }
}

/** @param {Element} current @param {Element} next */
function patchAttributes(current, next) {
  for (const name of new Set([...current.getAttributeNames(), ...next.getAttributeNames()])) {
    const value = next.getAttribute(name);
    // The user decides which `details` elements are open.
    if (name === "open" || value === current.getAttribute(name)) continue;
    if (value === null) current.removeAttribute(name);
    else current.setAttribute(name, value);
  }
}

/** @param {Element} current @param {Element} next @param {Node[]} pinnedNodes */
function patchChildren(current, next, pinnedNodes) {
  const unmatched = indexChildren(current);
  const children = [...indexChildren(next)].map(([identity, nextChild]) => {
    const child = unmatched.get(identity);
    if (!child) return nextChild;
    unmatched.delete(identity);
    patchNode(child, nextChild, pinnedNodes);
    return child;
  });
  for (const child of unmatched.values()) child.remove();

  let cursor = current.firstChild;
  for (const child of children) {
    const isPinnedAhead =
      pinnedNodes.some((node) => child.contains(node)) &&
      cursor !== null &&
      (cursor.compareDocumentPosition(child) & Node.DOCUMENT_POSITION_FOLLOWING) !== 0;
    if (child === cursor || isPinnedAhead) cursor = child.nextSibling;
    else current.insertBefore(child, cursor);
  }
}

/**
 * Identifies each child by its `data-key` or `data-label`, or else by its tag, its first class and
 * the number of such siblings before it.
 * @param {Element} parent
 */
function indexChildren(parent) {
  /** @type {Map<string, ChildNode>} */
  const children = new Map();
  /** @type {Map<string, number>} */
  const counts = new Map();
  for (const child of parent.childNodes) {
    const name = child instanceof HTMLElement ? (child.dataset.key ?? child.dataset.label ?? child.classList[0]) : "";
    const kind = `${child.nodeName} ${name}`;
    const count = counts.get(kind) ?? 0;
    counts.set(kind, count + 1);
    children.set(`${kind} ${count}`, child);
  }
  return children;
}
