// Two charts: the frozen share and the learning rate by step, and the freeze step by mantissa length.

const MAX_COLOURS = 8; // further formats could not be told apart by colour
const MAX_DOTS = 60; // a curve with more points gets no markers

function colourOf(data, index, chosen) {
  if (data.formats.length <= MAX_COLOURS) return `var(--c${index})`;
  return index === chosen ? "var(--c0)" : "var(--other)";
}

const path = (curve, x, y, attributes) =>
  shape("path", {
    d: "M" + curve.x.map((step, i) => `${x(step).toFixed(1)},${y(curve.y[i]).toFixed(1)}`).join("L"),
    ...attributes,
  });
const dots = (curve, x, y, r) =>
  curve.x.length > MAX_DOTS ? [] : curve.x.map((step, i) => shape("circle", { cx: x(step), cy: y(curve.y[i]), r }));
const swatch = (color, mark) => shape("svg", { width: 24, height: 10, color, "aria-hidden": true }, mark);
const stroke = (kind) => svgLine(0, 5, 24, 5, { class: kind });

function drawCurves(data, chosen) {
  const node = byId("curves"), width = node.clientWidth, format = data.formats[chosen];
  const x = linear(data.start, data.end, 62, width - 12);
  const y = linear(0, 1, width < 600 ? 220 : 300, 24);
  const bottom = y.start + (data.lr ? 108 : 0), color = colourOf(data, chosen, chosen);
  const svg = shape("svg", { width, height: bottom + 38 });
  valueAxis(svg, x, y, [0, 0.25, 0.5, 0.75, 1], percent, data.measure);
  stepAxis(svg, x, bottom);
  if (data.lr) {
    const peak = Math.max(...data.lr.y), lrScale = linear(0, peak, bottom, y.start + 26);
    const text = (value) => (value ? value.toExponential(1).replace(".0", "") : "0");
    valueAxis(svg, x, lrScale, peak ? [0, peak / 2, peak] : [0], text, "learning rate");
    svg.append(path(data.lr, x, lrScale, { id: "lr" }), ...dots(data.lr, x, lrScale, 2));
  }

  const key = [];
  const addToKey = (mark, text, tint = color) => key.push(html("span", {}, swatch(tint, mark), text));
  const order = [...data.formats.keys()].filter((i) => i !== chosen).concat(chosen);
  for (const i of order) {
    const { reported, forecast } = data.formats[i], line = forecast || reported;
    const group = shape("g", { color: colourOf(data, i, chosen), class: "series" });
    if (line) group.append(path(line, x, y, { class: i === chosen ? "chosen" : "" }));
    if (reported && (i === chosen || data.formats.length <= MAX_COLOURS)) {
      group.append(...dots(reported, x, y, i === chosen ? 3.5 : 2.5));
    }
    svg.append(group);
  }
  addToKey(stroke("chosen"), `${format.name}${format.forecast ? ", forecast" : ""}`);
  if (format.forecast && format.reported && format.reported.x.length <= MAX_DOTS) {
    addToKey(shape("circle", { cx: 12, cy: 5, r: 3.5 }), "computed from the input at these steps");
  }
  if (data.formats.length > MAX_COLOURS) addToKey(stroke(""), "other formats", "var(--other)");
  for (const [kind, text] of [["unchanged", "unchanged, but update not lost"], ["idle", "idle (update is zero)"]]) {
    if (!format[kind]) continue;
    svg.append(path(format[kind], x, y, { class: kind, color }));
    addToKey(stroke(kind), text);
  }
  svg.append(svgLine(x.start, y(data.threshold), x.end, y(data.threshold), { class: "threshold" }));
  addToKey(stroke("threshold"), `freeze threshold, ${percent(data.threshold)}`);
  if (format.interval && format.interval[0] < format.interval[1]) {
    const [left, right] = format.interval.map(x), band = { class: "band", color };
    svg.append(shape("rect", { x: left, y: y.end, width: right - left, height: bottom - y.end, ...band }));
    addToKey(shape("rect", { width: 24, height: 10, ...band }), "likely range of the freeze step");
  }
  if (format.freeze !== null) {
    const at = x(format.freeze), inRightHalf = at > (x.start + x.end) / 2;
    svg.append(
      svgLine(at, 4, at, bottom, { class: "freeze", color }),
      label(`freezes at step ${withCommas(format.freeze)}`, at + (inRightHalf ? -5 : 5), 14, inRightHalf ? "end" : "start", { class: "halo" }),
    );
  }
  node.replaceChildren(svg);
  byId("key").replaceChildren(...key);
  readCurves(data, format, svg, x, y, bottom);
}

function readCurves(data, format, svg, x, y, bottom) {
  const line = format.forecast || format.reported, readout = byId("curves-readout");
  const cursor = svg.appendChild(shape("g"));
  readout.textContent = line ? HINT : "There is no data to draw.";
  if (!line) return makeReadable(byId("curves"), () => {}, () => false);
  let position = -1;
  function read(i) {
    position = clamp(i, 0, line.x.length - 1);
    const step = line.x[position], at = x(step);
    cursor.replaceChildren(
      svgLine(at, y.end, at, bottom, { class: "cursor" }),
      shape("circle", { cx: at, cy: y(line.y[position]), r: 4, class: "open" }),
    );
    const readings = [`${format.name} ${percent(line.y[position])}${format.forecast ? " (forecast)" : ""}`];
    // Downsampling keeps different steps of each curve. Show a value only if it is for this very step.
    const add = (curve, text) => {
      const found = curve ? curve.x.indexOf(step) : -1;
      if (found >= 0) readings.push(text(curve.y[found]));
    };
    if (data.formats.length <= MAX_COLOURS) {
      for (const other of data.formats) {
        if (other !== format) add(other.forecast || other.reported, (v) => `${other.name} ${percent(v)}`);
      }
    }
    add(format.idle, (v) => `idle ${percent(v)}`);
    add(data.lr, (v) => `lr ${v.toExponential(2)}`);
    readout.textContent = `Step ${withCommas(step)}: ${readings.join(", ")}`;
  }
  makeReadable(
    byId("curves"),
    (left) => read(nearest(line.x, x.invert(left))),
    (right) => (right === 0 ? false : read(position + right)),
  );
}

function drawMantissas(data) {
  const node = byId("mantissas");
  if (!node) return;
  const width = node.clientWidth, steps = data.mantissas, neverY = 26;
  const x = linear(0.3, steps.length + 0.7, Math.max(62, 7 * withCommas(data.end).length + 28), width - 4);
  const y = linear(data.start, data.end, 230, 54);
  const svg = shape("svg", { width, height: y.start + 38 });
  valueAxis(svg, x, y, ticks(y, 30, 1), withCommas, "freeze step");
  svg.append(
    svgLine(x.start, neverY, x.end, neverY, { class: "grid" }),
    label("never", x.start - 6, neverY + 4, "end"),
    label("mantissa bits", (x.start + x.end) / 2, y.start + 33, "middle"),
  );
  for (const [bits, name] of [[7, "bf16"], [10, "fp16"], [23, "fp32"]]) {
    svg.append(
      svgLine(x(bits), 16, x(bits), y.start, { class: "threshold" }),
      label(name, x(bits), 11, bits === 23 ? "end" : "middle"),
    );
  }
  const frozen = { x: [], y: [] }, marks = shape("g", { color: "var(--c0)" });
  steps.forEach((step, i) => {
    if (width >= 600 || i % 2 === 0) svg.append(label(i + 1, x(i + 1), y.start + 16, "middle"));
    const tip = shape("title", {}, `m${i + 1}: ${step === null ? "never" : withCommas(step)}`);
    const placement = step === null ? { cy: neverY, class: "open" } : { cy: y(step) };
    marks.append(shape("circle", { cx: x(i + 1), r: 4, ...placement }, tip));
    if (step !== null) {
      frozen.x.push(i + 1);
      frozen.y.push(step);
    }
  });
  if (frozen.x.length) marks.prepend(path(frozen, x, y));
  svg.append(marks);
  node.replaceChildren(svg);
}
