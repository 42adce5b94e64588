"use strict";
const report = JSON.parse(document.getElementById("report").textContent);
const layers = report.layers;
const EXACT = 200;
const byId = (id) => document.getElementById(id);
const titleOf = (layer) => layer.module || layer.name;

function make(tag, attributes = {}, ...children) {
  const isDrawn = ["svg", "line", "text", "rect", "circle", "path", "title"].includes(tag);
  const node = isDrawn ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

const orBlank = (spell) => (value) => (value === null || value === undefined ? "" : spell(value));
const decibels = orBlank((value) => (value >= EXACT ? "exact" : value.toFixed(1)));
const percent = (digits) => orBlank((value) => `${(100 * value).toFixed(digits)}%`);
const fixed = (digits) => orBlank((value) => value.toFixed(digits));
const short = orBlank((value) => String(Number(value.toPrecision(3))));

// Plots

function roundTicks(low, high, count) {
  const rough = (high - low) / count;
  const unit = 10 ** Math.floor(Math.log10(rough));
  const step = unit * [1, 2, 5, 10].find((times) => times * unit >= rough);
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, index) => (first + index) * step);
}

function axes(id, width, height, [left, right], [bottom, top], { spellY = short, xTicks = 6, yTicks = 5 } = {}) {
  if (!(top > bottom)) top = bottom + 1;
  if (!(right > left)) right = left + 1;
  const x = (value) => 44 + ((value - left) / (right - left)) * (width - 56);
  const y = (value) => height - 22 - ((value - bottom) / (top - bottom)) * (height - 32);
  const svg = make("svg", { viewBox: `0 0 ${width} ${height}`, role: "img" });
  for (const tick of roundTicks(bottom, top, yTicks)) {
    svg.append(make("line", { class: "grid", x1: x(left), x2: x(right), y1: y(tick), y2: y(tick) }));
    svg.append(make("text", { x: 38, y: y(tick) + 4, "text-anchor": "end" }, spellY(tick)));
  }
  for (const tick of roundTicks(left, right, xTicks)) {
    svg.append(make("text", { x: x(tick), y: height - 6, "text-anchor": "middle" }, short(tick)));
  }
  byId(id).replaceChildren(svg);
  const path = (points, kind) => {
    const steps = points.map(([across, up]) => `${x(across).toFixed(1)},${y(up).toFixed(1)}`);
    svg.append(make("path", { class: kind, d: `M${steps.join("L")}` }));
  };
  return { svg, x, y, path };
}

function drawDepth() {
  const inexact = layers.flatMap((layer) => [layer.sqnr, layer.own_sqnr]).filter((value) => Math.abs(value) < 90);
  const top = Math.min(70, Math.max(40, ...inexact) + 5);
  const bottom = Math.max(-20, Math.min(5, ...inexact) - 5);
  const within = (value) => Math.max(bottom, Math.min(top, value));
  const ticks = Math.min(12, layers.length);
  const { svg, x, y, path } = axes("depth", 1200, 200, [0.5, layers.length + 0.5], [bottom, top], { xTicks: ticks });
  const width = x(1) - x(0);
  const largest = Math.max(0.1, ...layers.map((layer) => layer.share));
  const shares = axes("shares", 1200, 120, [0.5, layers.length + 0.5], [0, largest], { xTicks: ticks, yTicks: 3, spellY: percent(0) });
  layers.forEach((layer, index) => {
    if (!layer.cause) return;
    const bar = Math.min(24, 0.7 * width);
    const place = { x: x(index + 1) - bar / 2, width: bar, y: shares.y(layer.share), height: shares.y(0) - shares.y(layer.share) };
    const mark = make("rect", { class: "mark share", ...place }, make("title", {}, `${titleOf(layer)}: ${percent(1)(layer.share)}`));
    mark.addEventListener("click", () => choose(layer));
    shares.svg.append(mark);
    svg.append(make("circle", { class: "mark own", cx: x(index + 1), cy: y(within(layer.own_sqnr)), r: 3 }));
  });
  path(layers.map((layer, index) => [index + 1, within(layer.sqnr)]), "line so-far");
  for (const [index, layer] of layers.entries()) {
    const tip = `${titleOf(layer)} (${layer.op})\nso far: ${decibels(layer.sqnr)}, own: ${decibels(layer.own_sqnr)}, share: ${percent(1)(layer.share)}`;
    const place = { class: "target", x: x(index + 0.5), width, y: y(top), height: y(bottom) - y(top) };
    layer.target = make("rect", place, make("title", {}, tip));
    layer.target.addEventListener("click", () => choose(layer));
    svg.append(layer.target);
  }
}

function drawHistogram({ reach, counts }) {
  const used = counts[0].map((_, bin) => bin).filter((bin) => counts[0][bin] || counts[1][bin]);
  if (!used.length) return byId("histogram").replaceChildren("No finite values.");
  const edge = (bin) => (reach || 1) * ((2 * bin) / counts[0].length - 1);
  const level = (count) => (count ? Math.log10(count) + 0.3 : 0); // a count of one still shows
  const [first, end] = [used[0], used.at(-1) + 1];
  const spellY = (power) => (Number.isInteger(power) ? `1e${power}` : "");
  const top = Math.log10(Math.max(...counts.flat())) + 0.3;
  const { path } = axes("histogram", 400, 190, [edge(first), edge(end)], [-0.3, top], { spellY });
  for (const [side, kind] of ["area reference", "line model"].entries()) {
    const stairs = counts[side].slice(first, end).flatMap((count, bin) => [0, 1].map((to) => [edge(first + bin + to), level(count) - 0.3]));
    path([[edge(first), -0.3], ...stairs, [edge(end), -0.3]], kind);
  }
}

function drawChannels(id, ranges, beside) {
  if (!ranges) return byId(id).replaceChildren("It reads no floats.");
  const ends = [ranges, beside ?? ranges].flatMap((own) => [...own.lowest, ...own.highest]);
  const { path } = axes(id, 400, 190, [0, ranges.step * ranges.lowest.length], [Math.min(0, ...ends), Math.max(0, ...ends)]);
  const stairs = (values) => values.flatMap((value, group) => [0, 1].map((to) => [(group + to) * ranges.step, value ?? 0]));
  const outline = [...stairs(ranges.highest), ...stairs(ranges.lowest).reverse()];
  path(outline, "area reference");
  path(outline, "line thin reference");
  for (const values of beside ? [beside.lowest, beside.highest] : []) path(stairs(values), "line thin model");
}

function choose(layer) {
  for (const other of layers) for (const node of [other.row, other.target]) node.classList.toggle("chosen", other === layer);
  byId("detail-name").textContent = `${titleOf(layer)} (${[layer.op, ...layer.includes].join(" + ")})`;
  byId("detail-cause").textContent = layer.cause || "Given the reference's input, it gives the reference's output.";
  const listed = (name, channels) => (channels.length ? ` Outlying ${name} channels: ${channels.join(", ")}.` : "");
  byId("detail-facts").textContent =
    `Runs with: ${layer.formats}. Matched by ${layer.matched_by}.` +
    listed("input", layer.outlier_channels) +
    listed("output", layer.output_outlier_channels);
  drawHistogram(layer.histogram);
  drawChannels("input-channels", layer.channels.input);
  drawChannels("output-channels", layer.channels.output, layer.channels.model);
}

// Tables. A column is its heading, a function that gives a row's value, and for a number, how to spell it.

function fillTable(id, rows, columns) {
  const cell = (row, [, read, spell]) => make("td", spell ? { class: "number" } : {}, (spell ?? String)(read(row)));
  for (const row of rows) row.row = make("tr", {}, ...columns.map((column) => cell(row, column)));
  const body = make("tbody", {}, ...rows.map((row) => row.row));
  const heads = columns.map(([heading, read, spell, tip]) => {
    const head = make("th", { class: spell ? "number" : "", title: tip ?? "" }, make("button", {}, heading));
    head.addEventListener("click", () => {
      const sense = head.getAttribute("aria-sort") === "ascending" ? -1 : 1;
      for (const other of heads) other.removeAttribute("aria-sort");
      head.setAttribute("aria-sort", sense > 0 ? "ascending" : "descending");
      const compare = (a, b) => (spell ? a - b : a.localeCompare(b, "en", { numeric: true }));
      const isBlank = (row) => Number((read(row) ?? null) === null);
      const order = (a, b) => isBlank(a) - isBlank(b) || (isBlank(a) ? 0 : sense * compare(read(a), read(b)));
      body.append(...[...rows].sort(order).map((row) => row.row));
    });
    return head;
  });
  byId(id).replaceChildren(make("thead", {}, make("tr", {}, ...heads)), body);
}

function fillLayers(worstFirst) {
  const extra = (field, spell, tip) =>
    [...new Set(layers.flatMap((layer) => Object.keys(layer[field])))].map((name) => [name, (layer) => layer[field][name], spell, tip]);
  fillTable("layers", worstFirst, [
    ["#", (layer) => layers.indexOf(layer) + 1, String, "Its place in the model"],
    ["layer", titleOf],
    ["op", (layer) => layer.op],
    ["share", (layer) => layer.share, percent(1), "Of the error that all layers cause in the output"],
    ["output dB", (layer) => layer.output_sqnr, decibels, "The output's signal-to-noise, if only this layer differed"],
    ["own dB", (layer) => layer.own_sqnr, decibels, "Given the reference's input"],
    ...extra("candidates", decibels, "Its own signal-to-noise in this candidate"),
    ["so far dB", (layer) => layer.sqnr, decibels, "With the error of all the layers before it"],
    ["weight dB", (layer) => layer.weight_sqnr, decibels],
    ["ms", (layer) => layer.ms, fixed(3), "Its time for one input"],
    ["L2", (layer) => layer.l2, fixed(4), "The error's length over the reference's, so far"],
    ["cosine", (layer) => layer.cosine, fixed(4)],
    ["largest", (layer) => layer.max_error, short, "The largest error so far"],
    ["clipped", (layer) => layer.clipped, percent(2), "The share of values beyond a fixed range"],
    ...extra("metrics", short),
  ]);
  const exact = layers.filter((layer) => !layer.cause).length;
  const fold = () => byId("layers").classList.toggle("folded", !byId("show-exact").checked);
  byId("exact-count").textContent = `Show the ${exact} ${exact === 1 ? "layer that is" : "layers that are"} exact`;
  byId("folded").hidden = !exact;
  byId("show-exact").addEventListener("change", fold);
  fold();
  for (const layer of layers) {
    layer.row.classList.toggle("exact", !layer.cause);
    layer.row.tabIndex = 0;
    const show = () => (choose(layer), byId("detail").scrollIntoView({ block: "nearest" }));
    layer.row.addEventListener("click", show);
    layer.row.addEventListener("keydown", (event) => event.key === "Enter" && show());
  }
}

function fillPlainTable(id, headings, rows) {
  const line = (tag, cells) => make("tr", {}, ...cells.map((cell, place) => make(tag, place && typeof cell === "string" ? { class: "number" } : {}, cell)));
  byId(id).replaceChildren(make("thead", {}, line("th", headings)), make("tbody", {}, ...rows.map((cells) => line("td", cells))));
  byId(`${id}-section`).hidden = !rows.length;
}

function fillAdvice() {
  const figures = ({ sqnr, size, ms }) => [sqnr >= 90 ? "exact" : decibels(sqnr), short(size && size / 1e6), short(ms)];
  const rows = report.advice.map(({ text, recipe }, place) => {
    const file = { href: `data:text/yaml;charset=utf-8,${encodeURIComponent(recipe)}`, download: `advice-${place + 1}.yaml` };
    const saving = make("p", {}, make("a", file, "Save it"), ", and give it to compile as --recipe.");
    const details = make("details", {}, make("summary", {}, "Recipe"), make("pre", {}, recipe), saving);
    return [make("div", {}, `${place + 1}. ${text}`, details), ...figures(report.advice[place])];
  });
  fillPlainTable("advice", ["forecast", "dB", "MB", "ms an input"], rows.length ? [["As it is", ...figures(report)], ...rows] : []);
}

function fillKinds() {
  const kinds = report.kinds.filter((kind) => kind.share >= 0.01).slice(0, 8);
  const bar = (kind, part) => make("span", { class: `bar ${part}`, style: `width: ${(99 * kind[part]) / kinds[0].share}%` });
  const rows = kinds.map((kind) => [
    kind.name,
    String(kind.layers),
    ...[kind.share, kind.weights, kind.activations].map(percent(0)),
    make("div", {}, bar(kind, "weights"), bar(kind, "activations")),
  ]);
  fillPlainTable("kinds", ["kind", "layers", "share", "weights", "activations", ""], rows);
}

function fillInputs() {
  const { changed, changed_count: count } = report;
  const columns = [["where", (row) => row.where], ["input", (row) => row.text], ["dB", (row) => row.sqnr, decibels]];
  const answers = [["reference", (row) => row.reference], ["model", (row) => row.model]];
  const some = count > changed.length ? `: the first ${changed.length} of ${count}` : "";
  byId("inputs-title").textContent = count ? `${report.kl === null ? "Predictions" : "Next tokens"} that changed${some}` : "Inputs with the most error";
  fillTable("inputs", count ? changed : report.worst_inputs, count ? [...columns, ...answers] : columns);
}

const [headline, ...rest] = report.verdict.split(/(?<=\.) /);
byId("names").textContent = `${report.model_title} against ${report.reference_title}`;
byId("headline").textContent = headline;
byId("verdict").textContent = rest.join(" ");
const worstFirst = [...layers].sort((a, b) => a.output_sqnr - b.output_sqnr || a.own_sqnr - b.own_sqnr);
fillAdvice();
fillKinds();
fillLayers(worstFirst);
fillInputs();
fillTable("unmatched", report.unmatched, ["side", "module", "op", "reason"].map((name) => [name, (row) => row[name]]));
byId("unmatched-section").hidden = !report.unmatched.length;
byId("detail").hidden = byId("depth-section").hidden = !layers.length;
if (layers.length) {
  drawDepth();
  choose(worstFirst[0]);
}
