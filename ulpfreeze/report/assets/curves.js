// The shares against the step with the lr beneath, and the freeze step against mantissa length.

const COLOURS = 8; // more formats than this cannot be told apart by colour
const DOTS = 60; // up to here, each point is marked

function colourOf(data, index, chosen) {
  if (data.formats.length <= COLOURS) return `var(--c${index})`;
  return index === chosen ? "var(--c0)" : "var(--other)";
}

const path = (curve, x, y, more) =>
  shape("path", {
    d: "M" + curve.x.map((step, i) => `${x(step).toFixed(1)},${y(curve.y[i]).toFixed(1)}`).join("L"),
    ...more,
  });
const dots = (curve, x, y, r) =>
  curve.x.length > DOTS ? [] : curve.x.map((step, i) => shape("circle", { cx: x(step), cy: y(curve.y[i]), r }));
const swatch = (color, mark) => shape("svg", { width: 24, height: 10, color, "aria-hidden": true }, mark);
const stroke = (kind) => rule(0, 5, 24, 5, { class: kind });

function drawCurves(data, chosen) {
  const node = byId("curves"), width = node.clientWidth, format = data.formats[chosen];
  const x = linear(data.start, data.end, 62, width - 12);
  const y = linear(0, 1, width < 600 ? 220 : 300, 24);
  const bottom = y.start + (data.lr ? 108 : 0), color = colourOf(data, chosen, chosen);
  const svg = shape("svg", { width, height: bottom + 38 });
  valueAxis(svg, x, y, [0, 0.25, 0.5, 0.75, 1], percent, data.measure);
  stepAxis(svg, x, bottom);
  if (data.lr) {
    const peak = Math.max(...data.lr.y), rate = linear(0, peak, bottom, y.start + 26);
    const text = (value) => (value ? value.toExponential(1).replace(".0", "") : "0");
    valueAxis(svg, x, rate, peak ? [0, peak / 2, peak] : [0], text, "learning rate");
    svg.append(path(data.lr, x, rate, { id: "lr" }), ...dots(data.lr, x, rate, 2));
  }

  const key = [];
  const explain = (mark, text, tint = color) => key.push(html("span", {}, swatch(tint, mark), text));
  const order = [...data.formats.keys()].filter((i) => i !== chosen).concat(chosen);
  for (const i of order) {
    const { shown, forecast } = data.formats[i], line = forecast || shown;
    const group = shape("g", { color: colourOf(data, i, chosen), class: "series" });
    if (line) group.append(path(line, x, y, { class: i === chosen ? "chosen" : "" }));
    if (shown && (i === chosen || data.formats.length <= COLOURS)) {
      group.append(...dots(shown, x, y, i === chosen ? 3.5 : 2.5));
    }
    svg.append(group);
  }
  explain(stroke("chosen"), `${format.name}${format.forecast ? ", forecast" : ""}`);
  if (format.forecast && format.shown && format.shown.x.length <= DOTS) {
    explain(shape("circle", { cx: 12, cy: 5, r: 3.5 }), "at the steps that the input shows");
  }
  if (data.formats.length > COLOURS) explain(stroke(""), "other formats", "var(--other)");
  for (const [kind, text] of [["unchanged", "unchanged, not lost"], ["idle", "idle"]]) {
    if (!format[kind]) continue;
    svg.append(path(format[kind], x, y, { class: kind, color }));
    explain(stroke(kind), text);
  }
  svg.append(rule(x.start, y(data.threshold), x.end, y(data.threshold), { class: "threshold" }));
  explain(stroke("threshold"), `threshold, ${percent(data.threshold)}`);
  if (format.interval && format.interval[0] < format.interval[1]) {
    const [left, right] = format.interval.map(x), band = { class: "band", color };
    svg.append(shape("rect", { x: left, y: y.end, width: right - left, height: bottom - y.end, ...band }));
    explain(shape("rect", { width: 24, height: 10, ...band }), "where the freeze may begin");
  }
  if (format.freeze !== null) {
    const at = x(format.freeze), late = at > (x.start + x.end) / 2;
    svg.append(
      rule(at, 4, at, bottom, { class: "freeze", color }),
      label(`freezes at ${whole(format.freeze)}`, at + (late ? -5 : 5), 14, late ? "end" : "start", { class: "halo" }),
    );
  }
  node.replaceChildren(svg);
  byId("key").replaceChildren(...key);
  readCurves(data, format, svg, x, y, bottom);
}

function readCurves(data, format, svg, x, y, bottom) {
  const line = format.forecast || format.shown, readout = byId("curves-readout");
  const cursor = svg.appendChild(shape("g"));
  readout.textContent = line ? HINT : "There is no share to draw.";
  if (!line) return explore(byId("curves"), () => {}, () => false);
  let place = -1;
  function read(i) {
    place = clamp(i, 0, line.x.length - 1);
    const step = line.x[place], at = x(step);
    cursor.replaceChildren(
      rule(at, y.end, at, bottom, { class: "cursor" }),
      shape("circle", { cx: at, cy: y(line.y[place]), r: 4, class: "open" }),
    );
    const parts = [`${format.name} ${percent(line.y[place])}${format.forecast ? " (forecast)" : ""}`];
    // Thinning keeps other steps of each curve, and a neighbour's value would be a wrong one.
    const add = (curve, text) => {
      const found = curve ? curve.x.indexOf(step) : -1;
      if (found >= 0) parts.push(text(curve.y[found]));
    };
    for (const other of data.formats.length <= COLOURS ? data.formats : []) {
      if (other !== format) add(other.forecast || other.shown, (v) => `${other.name} ${percent(v)}`);
    }
    add(format.idle, (v) => `idle ${percent(v)}`);
    add(data.lr, (v) => `lr ${v.toExponential(2)}`);
    readout.textContent = `Step ${whole(step)}: ${parts.join(", ")}`;
  }
  explore(
    byId("curves"),
    (left) => read(nearest(line.x, x.invert(left))),
    (right) => right !== 0 && read(place + right),
  );
}

function drawMantissas(data) {
  const node = byId("mantissas");
  if (!node) return;
  const width = node.clientWidth, steps = data.mantissas, never = 26;
  const x = linear(0.3, steps.length + 0.7, Math.max(62, 7 * whole(data.end).length + 28), width - 4);
  const y = linear(data.start, data.end, 230, 54);
  const svg = shape("svg", { width, height: y.start + 38 });
  valueAxis(svg, x, y, ticks(y, 30, 1), whole, "freeze step");
  svg.append(
    rule(x.start, never, x.end, never, { class: "grid" }),
    label("never", x.start - 6, never + 4, "end"),
    label("mantissa bits", (x.start + x.end) / 2, y.start + 33, "middle"),
  );
  for (const [bits, name] of [[7, "bf16"], [10, "fp16"], [23, "fp32"]]) {
    svg.append(
      rule(x(bits), 16, x(bits), y.start, { class: "threshold" }),
      label(name, x(bits), 11, bits === 23 ? "end" : "middle"),
    );
  }
  const frozen = { x: [], y: [] }, marks = shape("g", { color: "var(--c0)" });
  steps.forEach((step, i) => {
    if (width >= 600 || i % 2 === 0) svg.append(label(i + 1, x(i + 1), y.start + 16, "middle"));
    const tip = shape("title", {}, `m${i + 1}: ${step === null ? "never" : whole(step)}`);
    const look = step === null ? { cy: never, class: "open" } : { cy: y(step) };
    marks.append(shape("circle", { cx: x(i + 1), r: 4, ...look }, tip));
    if (step !== null) frozen.x.push(i + 1), frozen.y.push(step);
  });
  if (frozen.x.length) marks.prepend(path(frozen, x, y));
  svg.append(marks);
  node.replaceChildren(svg);
}
