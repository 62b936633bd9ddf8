// The heat map, with a row for each tensor and a column for each range of steps.

const IDLE = 255; // the cell value for steps at which every update is zero
const MAX_HEIGHT = 1200; // in pixels. With more tensors than that, a row shows the highest of several.
const RAMP = [[33, 92, 160], [137, 188, 220], [247, 240, 220], [240, 150, 80], [165, 30, 30]];
const GREY = "rgb(140,140,140)";

// Blue below the threshold, red above it.
function heatColour(cell, threshold) {
  if (cell === IDLE) return GREY;
  const share = cell / 100;
  const at = share < threshold ? (2 * share) / threshold : 4 - (2 * (1 - share)) / (1 - threshold || 1);
  const low = Math.min(Math.floor(at), 3);
  return `rgb(${RAMP[low].map((v, i) => Math.round(v + (at - low) * (RAMP[low + 1][i] - v)))})`;
}

function drawScale(data) {
  const width = byId("scale").clientWidth, x = linear(0, 1, 10, Math.min(width - 170, 300));
  const svg = shape("svg", { width, height: 34 }), end = x.end;
  for (let cell = 0; cell <= 100; cell++) {
    const fill = heatColour(cell, data.threshold), left = x(cell / 101);
    svg.append(shape("rect", { x: left, y: 2, width: end - left, height: 12, fill }));
  }
  for (const share of [0, 0.5, 1]) svg.append(label(percent(share), x(share), 28, "middle"));
  svg.append(
    shape("rect", { x: end + 34, y: 2, width: 20, height: 12, fill: GREY }),
    label("idle", end + 44, 28, "middle"),
    shape("rect", { x: end + 109, y: 2, width: 4, height: 12, fill: "#000", stroke: "#fff" }),
    label("freeze step", end + 111, 28, "middle"),
  );
  byId("scale").replaceChildren(svg);
}

function shorten(name, maxLength) {
  const letters = [...name];
  return letters.length <= maxLength ? name : "\u2026" + letters.slice(1 - maxLength).join("");
}

// `rows` are indices into the format's lists, from the top row down.
function drawHeat(data, format, rows) {
  const node = byId("heat"), readout = byId("heat-readout"), width = node.clientWidth;
  readout.textContent = rows.length ? HINT : "No tensor name contains that text.";
  if (!rows.length) {
    node.replaceChildren();
    return makeReadable(node, () => {}, () => false);
  }
  const { from, to } = format.heat;
  const cells = (format.heat.bytes ??= Uint8Array.from(atob(format.heat.cells), (c) => c.charCodeAt(0)));
  const name = (row) => data.names[format.tensors[row]];
  const longest = rows.reduce((length, row) => Math.max(length, name(row).length), 2);
  const maxLength = Math.min(longest, Math.floor((0.42 * width - 12) / 6.7));
  const x = linear(data.start, data.end, Math.ceil(6.7 * maxLength) + 12, width - 12);
  const rowHeight = rows.length <= 80 ? clamp(Math.floor(480 / rows.length), 14, 28) : Math.floor(900 / rows.length) || 1;
  const top = 22, height = Math.min(rowHeight * rows.length, MAX_HEIGHT), y = linear(0, rows.length, top, top + height);
  const edge = (column) => Math.floor(x(column ? to[column - 1] : data.start) - x.start);

  const canvas = html("canvas", { width: x.end - x.start, height });
  Object.assign(canvas.style, { left: `${x.start}px`, top: `${top}px` });
  const context = canvas.getContext("2d"), bands = Math.min(rows.length, height), bandHeight = height / bands;
  const cellHeight = bandHeight >= 14 ? bandHeight - 1 : bandHeight; // tall rows get a gap between them
  const palette = Array.from({ length: 256 }, (_, cell) => heatColour(cell > 100 ? IDLE : cell, data.threshold));
  // Columns that share a pixel are merged by their highest value, so no spike is hidden.
  const starts = [...to.keys()].filter((column) => !column || edge(column) > edge(column - 1));
  const firstRowOf = (band) => Math.floor((band * rows.length) / bands);
  for (let band = 0; band < bands; band++) {
    const members = rows.slice(firstRowOf(band), firstRowOf(band + 1));
    starts.forEach((start, i) => {
      const stop = starts[i + 1] ?? to.length;
      let highest = -1;
      for (const row of members) {
        for (const cell of cells.subarray(row * to.length + start, row * to.length + stop)) {
          if (cell !== IDLE) highest = Math.max(highest, cell);
        }
      }
      context.fillStyle = palette[highest < 0 ? IDLE : highest];
      context.fillRect(edge(start), band * bandHeight, Math.max(edge(stop) - edge(start), 1), cellHeight);
    });
    context.fillStyle = "#000";
    for (const step of members.map((row) => format.freezes[row]).filter((step) => step !== null)) {
      context.fillRect(clamp(Math.round(x(step) - x.start) - 1, 0, canvas.width - 2), band * bandHeight, 2, cellHeight);
    }
  }

  const svg = shape("svg", { width, height: top + height + 38 });
  stepAxis(svg, x, top, -1);
  stepAxis(svg, x, top + height);
  const labelEvery = rowHeight >= 14 ? 1 : Math.ceil((18 * rows.length) / height);
  for (let i = Math.floor(labelEvery / 2); i < rows.length; i += labelEvery) {
    const middle = y(i + 0.5);
    svg.append(
      svgLine(x.start - 4, middle, x.start, middle, { color: "var(--quiet)" }),
      label(shorten(name(rows[i]), maxLength), x.start - 7, middle + 4, "end", { class: "name" }),
    );
  }
  const cursor = svg.appendChild(shape("rect", { class: "cursor" }));
  node.replaceChildren(canvas, svg);

  let position = null;
  function read(column, i) {
    column = clamp(column, 0, to.length - 1);
    i = clamp(i, 0, rows.length - 1);
    position = [column, i];
    const left = x.start + edge(column), box = { width: edge(column + 1) - edge(column) + 2, height: bandHeight + 2 };
    fillNode(cursor, { x: left - 1, y: y(i) - 1, ...box }, []);
    const cell = cells[rows[i] * to.length + column], several = from[column] < to[column];
    const steps = several ? `steps ${withCommas(from[column])} to ${withCommas(to[column])}` : `step ${withCommas(to[column])}`;
    const share = cell === IDLE ? "idle (update is zero)" : `${several ? "up to " : ""}${cell}%`;
    readout.textContent = `${name(rows[i])}, ${steps}: ${share}`;
  }
  makeReadable(
    node,
    (left, down) => read(to.filter((step) => step < x.invert(left)).length, Math.floor(y.invert(down))),
    (right, down) => {
      const [column, i] = position ?? [-1, down ? -1 : 0];
      read(column + right, i + down);
      cursor.scrollIntoView({ block: "nearest" });
    },
  );
}
