// Shapes, scales and axes. Text is only inserted as text nodes, never as HTML.

const byId = (id) => document.getElementById(id);
const withCommas = (n) => n.toLocaleString("en-US");
const clamp = (n, low, high) => Math.min(Math.max(n, low), high);

function percent(share) {
  const nearEnd = (share > 0 && share < 0.01) || (share > 0.99 && share < 1);
  return `${nearEnd ? (100 * clamp(share, 0.001, 0.999)).toFixed(1) : Math.round(100 * share)}%`;
}

function fillNode(node, attributes, children) {
  for (const [key, value] of Object.entries(attributes)) {
    if (key === "color") node.style.color = value;
    else node.setAttribute(key, value);
  }
  node.append(...children);
  return node;
}
const html = (name, attributes = {}, ...children) =>
  fillNode(document.createElement(name), attributes, children);
const shape = (name, attributes = {}, ...children) =>
  fillNode(document.createElementNS("http://www.w3.org/2000/svg", name), attributes, children);
const label = (text, x, y, anchor, attributes = {}) =>
  shape("text", { x, y, "text-anchor": anchor, ...attributes }, text);
const svgLine = (x1, y1, x2, y2, attributes) => shape("line", { x1, y1, x2, y2, ...attributes });

// Returns a function that maps values from `from` to `to` onto pixels from `start` to `end`.
function linear(from, to, start, end) {
  const scale = (value) => start + ((value - from) / (to - from || 1)) * (end - start);
  const invert = (pixel) => from + ((pixel - start) / (end - start)) * (to - from);
  return Object.assign(scale, { from, to, start, end, invert });
}

// Returns round tick values that are at least `minPixels` apart on screen and `minGap` in value.
function ticks(scale, minPixels, minGap = 0) {
  const rough = ((scale.to - scale.from) * minPixels) / Math.abs(scale.end - scale.start);
  if (!(rough > 0)) return [scale.from];
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = Math.max(minGap, power * [1, 2, 5, 10].find((n) => n * power >= rough));
  const values = [];
  for (let i = Math.ceil(scale.from / gap); i * gap <= scale.to * (1 + 1e-9); i++) values.push(i * gap);
  return values;
}

// `side` is 1 for labels below the axis, and -1 for labels above it.
function stepAxis(svg, x, y, side = 1) {
  for (const step of ticks(x, 8 * withCommas(x.to).length + 22, 1)) {
    const anchor = x.end - x(step) < 3.5 * withCommas(step).length - 8 ? "end" : "middle";
    svg.append(
      svgLine(x(step), y, x(step), y + 4 * side, { color: "var(--quiet)" }),
      label(withCommas(step), x(step), y + 4 + 12 * side, anchor),
    );
  }
  if (side > 0) svg.append(label("step", (x.start + x.end) / 2, y + 33, "middle"));
}

function valueAxis(svg, x, y, values, text, title) {
  for (const value of values) {
    svg.append(
      svgLine(x.start, y(value), x.end, y(value), { class: "grid" }),
      label(text(value), x.start - 6, y(value) + 4, "end"),
    );
  }
  const transform = `translate(11 ${(y.start + y.end) / 2}) rotate(-90)`;
  svg.append(label(title, 0, 0, "middle", { transform }));
}

// Returns the index of the value that is closest to `target`.
function nearest(values, target) {
  let best = 0;
  values.forEach((value, i) => {
    if (Math.abs(value - target) < Math.abs(values[best] - target)) best = i;
  });
  return best;
}

// Lets the user read a chart's values. The pointer calls point(x, y), in pixels. The keys call
// move(right, down), in data points; if that returns false, the key keeps its default action.
function makeReadable(node, point, move) {
  node.onpointermove = node.onpointerdown = (event) => {
    const box = node.getBoundingClientRect();
    point(event.clientX - box.left, event.clientY - box.top);
  };
  const moves = {
    ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1],
    Home: [-Infinity, 0], End: [Infinity, 0],
  };
  node.onkeydown = (event) => {
    if (!(event.key in moves) || event.altKey || event.ctrlKey || event.metaKey) return;
    const [right, down] = moves[event.key].map((n) => n * (event.shiftKey ? 20 : 1));
    if (move(right, down) !== false) event.preventDefault();
  };
}
const HINT = "Point at the chart to read its values, or focus it and use the arrow keys. Hold Shift to move faster.";
