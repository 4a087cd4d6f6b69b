// The pane with one process's output. The address's fragment is that process's id.

import { element, escaped } from "./text.js";

/** Past this many lines the oldest go, unless the reader has scrolled up. */
const LINE_LIMIT = 1000;
const PAUSED_LINE_LIMIT = 20000;

const [pane, lines, title] = ["log", "log-lines", "log-title"].map((id) => document.getElementById(id));
/** The process that is shown, the number of its next line, and what had the focus before. */
let shown = null;

function close() {
  pane.hidden = true;
  shown?.opener?.focus();
  shown = null;
}

/** `nameOf` gives a process's name, if it is known. `ask` gives its latest lines. */
export async function drawOutput(nameOf, ask) {
  const id = location.hash.slice(1);
  if (shown?.id !== id) {
    const name = nameOf(id);
    if (!name) return close();
    shown = { id, next: null, opener: document.activeElement };
    title.textContent = escaped(`Output of ${name}`);
    lines.replaceChildren();
    pane.hidden = false;
    lines.focus();
  }
  const mine = shown;
  const latest = await ask(id).catch(() => null);
  if (mine !== shown) return;
  const added = (latest ?? []).filter((line) => line.number >= (mine.next ?? 0));
  if (!added.length) {
    const none = latest ? "No output." : "The head gave no output.";
    if (mine.next === null) lines.replaceChildren(element("div", none, "note"));
    return;
  }
  const isAtEnd = lines.scrollHeight - lines.scrollTop - lines.clientHeight < 8;
  if (mine.next === null) lines.replaceChildren();
  const skipped = added[0].number - (mine.next ?? 0);
  if (skipped) lines.append(element("div", `${skipped} lines are not shown.`, "note"));
  lines.append(...added.map((line) => element("div", line.text || " ", line.channel)));
  mine.next = added.at(-1).number + 1;
  while (lines.children.length > (isAtEnd ? LINE_LIMIT : PAUSED_LINE_LIMIT)) lines.firstChild.remove();
  if (isAtEnd) lines.scrollTop = lines.scrollHeight;
}

addEventListener("keydown", (event) => {
  if (event.key === "Escape" && shown) location.hash = "-";
});
