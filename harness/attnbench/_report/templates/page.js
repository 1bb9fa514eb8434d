
"use strict";
const PAGE = 500; // rows shown at a time; laying out tens of thousands takes seconds
const SCALE = { k: 1024, M: 1024 * 1024 };
const byId = (id) => document.getElementById(id);
const results = byId("results");
const columns = [...results.tHead.rows[0].cells].map((cell) => cell.textContent);
const words = (text) => text.toLowerCase().split(/\s+/).filter(Boolean);
const textsOf = (row) => [...row.cells].map((cell) => cell.textContent.trim());
const entryOf = (row) => ({ row, texts: textsOf(row) });
let entries = [...results.tBodies[0].rows].map(entryOf);
let limit = PAGE;

// A term with "=" is a whole axis value, so that width=1 does not find width=16.
function matches(texts, terms) {
  const text = ` ${texts.join(" ").toLowerCase()} `;
  return terms.every((term) => text.includes(/=./.test(term) ? ` ${term} ` : term));
}

function show() {
  const terms = words(byId("search").value);
  const chosen = [...byId("filters").querySelectorAll("select")].filter((menu) => menu.value);
  const found = entries.filter(({ texts }) =>
    chosen.every((menu) => texts[columns.indexOf(menu.id)] === menu.value) && matches(texts, terms));
  results.tBodies[0].replaceChildren(...found.slice(0, limit).map(({ row }) => row));
  byId("count").value = `${found.length} of ${entries.length} rows`;
  byId("more").hidden = found.length <= limit;
}

// Text as alternating words and numbers, so that 512 < 2k < 1M and 9.5 < 1,200.
function sortKey(text) {
  return text.split(/((?:^-)?\d[\d,]*(?:\.\d+)?(?:e[-+]\d+)?(?:[kM]\b)?)/).map((part, index) =>
    index % 2 ? parseFloat(part.replaceAll(",", "")) * (SCALE[part.at(-1)] ?? 1) : part);
}

function compare(a, b) {
  const at = a.findIndex((part, index) => part !== b[index]);
  if (at < 0 || at >= b.length) return a.length - b.length;
  return a[at] < b[at] ? -1 : 1;
}

function sort(heading) {
  const table = heading.closest("table");
  const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  for (const other of heading.parentElement.cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const sorted = (table === results ? entries : [...table.tBodies[0].rows].map(entryOf))
    .map((entry) => ({ entry, text: entry.texts[heading.cellIndex] }))
    .map((item) => ({ ...item, key: sortKey(item.text) }))
    .sort((a, b) => !a.text - !b.text || sign * compare(a.key, b.key)) // empty cells go last
    .map(({ entry }) => entry);
  if (table === results) {
    entries = sorted;
    show();
  } else {
    for (const { row } of sorted) table.tBodies[0].append(row);
  }
}

for (const menu of byId("filters").querySelectorAll("select")) {
  const values = new Set(entries.map(({ texts }) => texts[columns.indexOf(menu.id)]));
  for (const value of [...values].filter(Boolean).sort()) menu.add(new Option(value, value));
}
for (const heading of document.querySelectorAll("th")) {
  heading.tabIndex = 0;
  heading.addEventListener("click", () => sort(heading));
  heading.addEventListener("keydown", (event) => event.key === "Enter" && sort(heading));
}
byId("filters").addEventListener("submit", (event) => event.preventDefault());
byId("filters").addEventListener("input", () => { limit = PAGE; show(); });
byId("more").addEventListener("click", () => { limit += PAGE; show(); });
show();
