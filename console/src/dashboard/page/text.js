// Amounts in words, and elements. Data reaches the page only through `textContent`.

/** Spells out whatever is invisible or could reorder the line. */
export function escaped(text) {
  const spell = (c) => `\\u{${c.charCodeAt(0).toString(16)}}`;
  return String(text).replace(/[\0-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]/g, spell);
}

export function element(tag, text = "", className = "") {
  const made = document.createElement(tag);
  made.textContent = escaped(text);
  if (className) made.className = className;
  return made;
}

export function bytes(amount) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  const power = Math.min(Math.floor(Math.log2(Math.max(amount, 1)) / 10), units.length - 1);
  return `${(amount / 1024 ** power).toFixed(power ? 1 : 0)} ${units[power]}`;
}

export function count(number, noun, plural = `${noun}s`) {
  return `${number.toLocaleString("en")} ${number === 1 ? noun : plural}`;
}

export function sum(items, value) {
  return items.reduce((total, item) => total + value(item), 0);
}

export function shape(parent, tag, attributes, text = "") {
  const made = document.createElementNS(parent.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.textContent = escaped(text);
  return parent.appendChild(made);
}
