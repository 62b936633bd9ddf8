// Reads the data, and redraws the page when a control changes.

async function readData() {
  const packed = Uint8Array.from(atob(byId("data").textContent), (c) => c.charCodeAt(0));
  return new Response(new Blob([packed]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

function start(data) {
  const first = Math.max(data.formats.findIndex((format) => ["bf16", "m7"].includes(format.name)), 0);
  const view = { chosen: first, filter: "", sort: null, sign: 1, all: false };
  const noCurves = !data.formats.some((format) => format.reported || format.forecast); // an audit of one checkpoint
  const all = (selector) => document.querySelectorAll(selector);

  function drawTensors() {
    const format = data.formats[view.chosen], rows = tableRows(data, format, view);
    drawTable(data, format, rows, view, sortBy);
    if (byId("order").selectedIndex === 0) rows.sort((a, b) => format.tensors[a] - format.tensors[b]);
    if (!noCurves) drawHeat(data, format, rows);
  }

  // Repeated clicks on a column sort it ascending, then descending, then worst first again.
  function sortBy(title) {
    const again = view.sort === title;
    Object.assign(view, { sort: again && view.sign < 0 ? null : title, sign: again ? -view.sign : 1 });
    drawTensors();
  }

  function choose(index) {
    view.chosen = byId("format").selectedIndex = index;
    for (const element of all("[data-format]")) element.hidden = Number(element.dataset.format) !== index;
    all("#legend button").forEach((button, i) => {
      button.setAttribute("aria-pressed", i === index);
      if (data.formats.length <= MAX_COLOURS) button.replaceChildren(swatch(colourOf(data, i), stroke("chosen")), data.formats[i].name);
    });
    byId("heat-title").textContent = `Each tensor by step, in ${data.formats[index].name}`;
    byId("table-title").textContent = `Tensors in ${data.formats[index].name}`;
    if (!noCurves) drawCurves(data, index);
    drawTensors();
  }

  data.formats.forEach((format, i) => {
    byId("legend").appendChild(html("button", { type: "button" }, format.name)).onclick = () => choose(i);
  });
  byId("format").onchange = (event) => choose(event.target.selectedIndex);
  byId("order").onchange = drawTensors;
  byId("more").onclick = () => {
    view.all = !view.all;
    drawTensors();
  };
  for (const input of all(".filter")) {
    input.oninput = () => {
      const before = input.getBoundingClientRect().top;
      view.filter = input.value;
      for (const other of all(".filter")) if (other !== input) other.value = input.value;
      drawTensors();
      scrollBy(0, input.getBoundingClientRect().top - before); // the heat map above may have shrunk
    };
  }

  for (const element of all(".drawn")) element.hidden = false;
  byId("chooser").hidden = byId("legend").hidden = data.formats.length === 1;
  byId("no-charts").hidden = true;
  for (const id of ["curves", "heat"]) byId(id).closest("section").hidden = noCurves;
  let drawnWidth = 0;
  function fit() {
    const width = document.body.clientWidth;
    if (width === drawnWidth || !width) return;
    drawnWidth = width;
    choose(view.chosen);
    if (!noCurves) drawScale(data);
    drawMantissas(data);
  }
  fit();
  new ResizeObserver(() => requestAnimationFrame(fit)).observe(document.body);
}

readData().then(start);
