"use strict";
const data = JSON.parse(document.getElementById("data").textContent);
const [runs, steps, groups] = ["run", "step", "group"].map((id) => document.getElementById(id));

// Strings among the children become text nodes. Nothing here is ever parsed as HTML.
function make(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter((child) => child || child === ""));
  return node;
}

function plot(node, figure) {
  Plotly.newPlot(node, structuredClone(figure.data), structuredClone(figure.layout), { displayModeBar: false, responsive: true });
}

function plotCurves(parent) {
  for (const node of parent?.querySelectorAll(".chart:empty") ?? []) plot(node, data.curves[node.dataset.metric]);
}

function placed(className, sides) {
  const node = make("div", { className });
  for (const [side, share] of Object.entries(sides)) node.style[side] = `${100 * Math.max(0, Math.min(1, share))}%`;
  return node;
}

// A timed box is drawn on a frame within half a second of it; of several such, the nearest.
function boxOn(frame, marks, className) {
  const gap = ([time]) => (time === null || frame.time === null ? 0 : Math.abs(time - frame.time));
  const [nearest] = (marks?.boxes ?? []).filter((box) => gap(box) <= 0.5).sort((a, b) => gap(a) - gap(b));
  if (!nearest) return null;
  const [x1, y1, x2, y2] = nearest[1].map((value) => value / 1000);
  return placed(`box ${className}`, { left: x1, top: y1, width: x2 - x1, height: y2 - y1 });
}

function frames(group) {
  return make("div", { id: "frames" }, ...(group.frames ?? []).map((frame) => make("figure", {},
    make("div", { className: "frame" },
      make("img", { src: `data:image/jpeg;base64,${frame.jpeg}`, alt: "A frame that the model saw" }),
      boxOn(frame, group.truth, "true"),
      ...group.rows.map((row, number) => !row.oracle && boxOn(frame, row.marks, `row${number}`))),
    make("figcaption", {}, frame.time === null ? "" : `${frame.time.toFixed(1)} s`))));
}

function spans(group, row) {
  const end = group.duration || 1.25 * group.truth.span[1] || 1;
  const bar = (span, kind) => span && placed(`span ${kind}`, { left: span[0] / end, right: 1 - span[1] / end });
  return make("div", { className: "track" }, bar(group.truth.span, "true"), bar(row.marks?.span, ""));
}

function reply(row) {
  const turns = row.episode?.turns ?? [{ text: row.response, result: null }];
  return make("td", { className: "text" }, ...turns.flatMap((turn) => [
    make("div", {}, turn.text), turn.result !== null && make("div", { className: "result" }, `→ ${turn.result}`),
  ]), row.episode?.stopped && make("div", { className: "muted" }, "(stopped by a limit)"));
}

const REASONS = {
  selection: "not among the few rows with the most signal",
  reward: "it could not be scored",
  variance_filter: "the group's rewards do not vary",
  refill: "the batch was filled without it",
};

function line(group, row, number) {
  const cell = (value) => make("td", { className: "number" }, typeof value === "number" ? value.toFixed(3) : "–");
  const reason = REASONS[row.dropped_by];
  const fate = row.kept ? "kept" : `dropped by ${row.dropped_by}${reason ? `: ${reason}` : ""}`;
  const mark = (on) => document.querySelectorAll(`.row${number}`).forEach((box) => box.classList.toggle("shown", on));
  return make("tr", {
    className: `${row.oracle ? "oracle" : ""} ${row.kept ? "" : "dropped"}`,
    onmouseenter: () => mark(true),
    onmouseleave: () => mark(false),
  }, make("td", {}, row.oracle ? "oracle" : `${row.sample}`), reply(row),
  group.truth?.span && make("td", {}, spans(group, row)),
  cell(row.reward), cell(row.advantage), cell(row.maxent_factor), make("td", {}, fate));
}

function showGroup() {
  const group = data.explorer[runs.value].steps[steps.value]?.[groups.value];
  const explorer = document.getElementById("explorer");
  if (!group) return explorer.replaceChildren(make("p", { className: "muted" }, "This run has no samples."));
  const label = typeof group.answer === "string" ? group.answer : JSON.stringify(group.answer);
  const head = (title, className = "") => make("th", { className }, title);
  const drawn = group.truth?.span || (group.truth?.boxes && group.frames?.length);
  explorer.replaceChildren(
    make("div", { id: "prompt", className: "text" }, group.prompt),
    make("p", {}, "Label: ", make("span", { className: "text" }, label), make("span", { className: "muted" }, ` · ${group.row}`)),
    frames(group),
    make("p", { className: "muted" }, group.note, drawn && "Green is the label, and orange a prediction."),
    make("div", { className: "wide" }, make("table", { id: "rows" },
      make("thead", {}, make("tr", {}, head("Row"), head("Response"), group.truth?.span && head("Span"),
        ...["Reward", "Advantage", "MaxEnt factor"].map((title) => head(title, "number")), head("Fate"))),
      make("tbody", {}, ...group.rows.map((row, number) => line(group, row, number))))));
}

function fill(select, entries) {
  select.replaceChildren(...entries.map(([value, text]) => new Option(text, value)));
}

function showStep() {
  const listed = data.explorer[runs.value].steps[steps.value] ?? [];
  fill(groups, listed.map((group, number) => [number, `${number + 1}: ${group.prompt.slice(0, 70)}`]));
  showGroup();
}

function showRun() {
  fill(steps, Object.keys(data.explorer[runs.value].steps).map((step) => [step, step]));
  steps.selectedIndex = steps.length - 1;
  showStep();
}

plotCurves(document.getElementById("headline"));
for (const section of document.querySelectorAll(".more")) section.ontoggle = () => plotCurves(section);
if (data.comparison) plot(document.getElementById("against-time"), data.comparison);
plot(document.getElementById("time"), data.time);
fill(runs, data.explorer.map((run, number) => [number, run.name]));
[runs.onchange, steps.onchange, groups.onchange] = [showRun, showStep, showGroup];
showRun();
