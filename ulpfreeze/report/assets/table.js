// The sortable table of tensors.

const PAGE_ROWS = 25;
const byName = new Intl.Collator("en", { numeric: true }).compare; // layer 2 before layer 10

// Returns the indices of the rows that pass the filter, sorted by the chosen column or worst first.
function tableRows(data, format, view) {
  const name = (row) => data.names[format.tensors[row]], wanted = view.filter.toLowerCase();
  const rows = [...format.tensors.keys()].filter((row) => name(row).toLowerCase().includes(wanted));
  if (view.sort === "tensor") return rows.sort((a, b) => view.sign * byName(name(a), name(b)));
  const ranks = format.columns.find((column) => column.title === view.sort)?.ranks;
  if (!ranks) return rows;
  const missing = (row) => ranks[row] === null; // these sort last in both directions
  return rows.sort((a, b) => missing(a) - missing(b) || view.sign * (ranks[a] - ranks[b]));
}

function drawTable(data, format, rows, view, sortBy) {
  const table = byId("tensors"), focused = table.tHead.querySelector(":focus")?.textContent;
  const titles = ["tensor", ...format.columns.map((column) => column.title)];
  const heads = titles.map((title, i) => {
    const button = html("button", { type: "button" }, title);
    button.onclick = () => sortBy(title);
    const sorted = title === view.sort ? { "aria-sort": view.sign > 0 ? "ascending" : "descending" } : {};
    return html("th", { scope: "col", class: i ? "" : "text", ...sorted }, button);
  });
  table.tHead.replaceChildren(html("tr", {}, ...heads));
  heads[titles.indexOf(focused)]?.firstChild.focus();

  const shown = view.all ? rows : rows.slice(0, PAGE_ROWS), body = html("tbody");
  for (const row of shown) {
    const pieces = data.names[format.tensors[row]].split(/(?<=\.)/); // a long name breaks at its dots
    const name = html("td", { class: "text" }, ...pieces.flatMap((part) => [part, html("wbr")]));
    body.append(html("tr", {}, name, ...format.columns.map((column) => html("td", {}, column.texts[row]))));
  }
  table.tBodies[0].replaceWith(body);
  const order = titles.includes(view.sort) ? `by ${view.sort}` : "worst first";
  byId("count").textContent = `${withCommas(shown.length)} of ${withCommas(format.tensors.length)} shown, ${order}.`;
  byId("more").hidden = rows.length <= PAGE_ROWS;
  byId("more").textContent = view.all ? `Show the first ${PAGE_ROWS}` : `Show all ${withCommas(rows.length)}`;
}
