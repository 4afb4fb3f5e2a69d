"use strict";
const data = JSON.parse(document.getElementById("data").textContent);
const [runs, steps, groups] = ["run", "step", "group"].map((id) => document.getElementById(id));

// Strings among the children become text nodes. Nothing here is ever parsed as HTML.
function make(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter((child) => child || child === ""));
  return node;
}

// A drag zooms only with a mouse. A finger must scroll the page.
function plot(node, figure) {
  const touch = matchMedia("(pointer: coarse), (max-width: 700px)").matches;
  const layout = { ...structuredClone(figure.layout), dragmode: touch ? false : "zoom" };
  Plotly.newPlot(node, structuredClone(figure.data), layout, { displayModeBar: false, responsive: true });
}

const muted = (...children) => make("div", { className: "muted" }, ...children);
const shown = (value) => (typeof value === "string" ? value : JSON.stringify(value));
const rounded = (value) => (typeof value === "number" ? value.toFixed(3) : "–");

// Its two ends, with a button for the rest.
function folded(text, className = "", limit = 1200) {
  const node = make("div", { className: `text ${className}` }, text);
  const letters = [...text];
  if (letters.length > 1.5 * limit) {
    const more = make("button", { onclick: () => node.replaceChildren(text) }, `Show ${letters.length - limit} more characters`);
    node.replaceChildren(letters.slice(0, limit / 2).join(""), "\n", more, "\n", letters.slice(-limit / 2).join(""));
  }
  return node;
}

// Each column is [title, class, a row's content].
function table(id, columns, rows, properties = () => ({})) {
  const cell = ([title, className, content], row) => {
    const node = make("td", { className }, content(row));
    node.dataset.title = title;
    return node;
  };
  return make("table", { id, className: "replies" },
    make("thead", {}, make("tr", {}, ...columns.map(([title, className]) => make("th", { className }, title)))),
    make("tbody", {}, ...rows.map((row, n) => make("tr", properties(row, n), ...columns.map((column) => cell(column, row))))));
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

// All of a group's bars have one scale, which holds the clip and every span.
function spans(group, row) {
  const end = Math.max(group.duration, group.truth.span[1], ...group.rows.map((own) => own.marks?.span?.[1] ?? 0)) || 1;
  const bar = (span, kind) => span && placed(`span ${kind}`, { left: span[0] / end, right: 1 - span[1] / end });
  return make("div", {}, make("div", { className: "track" }, bar(group.truth.span, "true"), bar(row.marks?.span, "")),
    make("div", { className: "axis" }, make("span", {}, "0"), make("span", {}, `${+end.toPrecision(4)} s`)));
}

function reply(row) {
  if (!row.episode) return folded(row.response);
  const turn = (title, text, className) => make("div", { className: "turn" }, muted(title), folded(text, className));
  const { turns, opening, stopped, failure } = row.episode;
  const results = (own) => [own, ...(own.more ?? [])].map((call) => call.result !== null && turn("Result", call.result, "result"));
  return make("div", {}, opening ? turn("The environment opens", opening, "result") : null,
    ...turns.flatMap((own, number) => [turn(`Turn ${number + 1}`, own.text), ...results(own)]),
    stopped && muted("(stopped by a limit)"), failure && muted(`(the environment broke: ${failure})`));
}

function showAnswers() {
  const { first, last, count, wrong, answers = [] } = data.explorer[runs.value].validation;
  const left = wrong > answers.length ? ` These are the ${answers.length} with the lowest reward.` : "";
  document.getElementById("wrong").textContent = count ? `${wrong} of ${count} are wrong at step ${last}.${left}` : "This run has no validation.";
  const scored = (row) => make("div", {}, reply(row), muted(`reward ${rounded(row.reward?.overall)}${row.truncated ? ", cut off" : ""}`));
  const columns = [
    ["Prompt", "whole", (row) => make("div", {}, folded(row.prompt, "", 200), muted(row.row.split("/").pop()))],
    ["Label", "whole", (row) => folded(shown(row.answer), "", 400)],
    answers[0]?.before && [first ? `Step ${first}` : "Before training", "whole", (row) => scored(row.before)],
    [`Step ${last}`, "whole", scored],
  ];
  document.getElementById("answers").replaceChildren(answers.length ? table("", columns.filter(Boolean), answers) : "");
}

const REASONS = {
  selection: "not among the few rows with the most signal",
  reward: "it could not be scored",
  variance_filter: "the group's rewards do not vary",
  refill: "the batch was filled without it",
};

function fate(row) {
  if (row.kept) return row.advantage === 0 ? "kept, but its advantage is 0" : "kept";
  return `dropped by ${row.dropped_by}${REASONS[row.dropped_by] ? `: ${REASONS[row.dropped_by]}` : ""}`;
}

function showGroup() {
  const group = data.explorer[runs.value].steps[steps.value]?.[groups.value];
  const explorer = document.getElementById("explorer");
  if (!group) return explorer.replaceChildren(muted("This run has no samples."));
  const drawn = group.truth?.span || (group.truth?.boxes && group.frames?.length);
  const selects = group.rows.some((row) => "advantage_at_selection" in row);
  const flat = group.rows.length > 1 && group.rows.every((row) => "reward" in row && row.reward === group.rows[0].reward);
  const columns = [
    ["Row", "", (row) => (row.oracle ? "oracle" : `${row.sample}`)],
    ["Response", "whole", reply],
    group.truth?.span && ["Span", "whole", (row) => spans(group, row)],
    ["Reward", "number", (row) => rounded(row.reward)],
    selects && ["Advantage at selection", "number", (row) => rounded(row.advantage_at_selection)],
    ["Final advantage", "number", (row) => rounded(row.kept ? row.advantage : null)],
    ["MaxEnt factor", "number", (row) => rounded(row.maxent_factor)],
    ["Fate", "", fate],
  ];
  const mark = (number, on) => document.querySelectorAll(`.row${number}`).forEach((box) => box.classList.toggle("shown", on));
  explorer.replaceChildren(
    Object.assign(folded(group.prompt, "prompt"), { id: "prompt" }),
    make("p", {}, "Label: ", make("bdi", { className: "text" }, shown(group.answer)), make("span", { className: "muted" }, ` · ${group.row}`)),
    frames(group),
    make("p", { className: "muted" }, group.note, drawn && "Green is the label, and orange a prediction."),
    flat ? make("p", { id: "flat", className: "finding" }, "This group carries no signal: all its rows have the same reward.") : "",
    make("div", { className: "wide" }, table("rows", columns.filter(Boolean), group.rows, (row, number) => ({
      className: `${row.oracle ? "oracle" : ""} ${row.kept ? "" : "dropped"}`,
      onmouseenter: () => mark(number, true),
      onmouseleave: () => mark(number, false),
    }))));
}

function fill(select, entries) {
  select.replaceChildren(...entries.map(([value, text]) => new Option(text, value)));
}

function showStep() {
  const run = data.explorer[runs.value];
  const [listed, chosen] = [run.steps[steps.value] ?? [], groups.selectedIndex];
  fill(groups, listed.map((group, number) => [number, `${number + 1}: ${group.prompt.slice(0, 70)}`]));
  groups.selectedIndex = Math.max(0, Math.min(chosen, listed.length - 1));
  document.getElementById("left-out").textContent = `This page holds ${steps.length} of the run's ${run.step_count} steps with `
    + `samples, and ${listed.length} of this step's ${run.group_counts[steps.value] ?? 0} groups. --steps and --groups set that.`;
  showGroup();
}

// The step that the reader chose stays, or the nearest that this run has; at first it is the last.
let wanted = Number.MAX_SAFE_INTEGER;

function showRun() {
  const own = Object.keys(data.explorer[runs.value].steps);
  fill(steps, own.map((step) => [step, step]));
  steps.value = own.sort((a, b) => Math.abs(a - wanted) - Math.abs(b - wanted))[0];
  showAnswers();
  showStep();
}

plotCurves(document.getElementById("headline"));
for (const section of document.querySelectorAll(".more")) section.ontoggle = () => plotCurves(section);
if (data.comparison) plot(document.getElementById("against-time"), data.comparison);
plot(document.getElementById("time"), data.time);
fill(runs, data.explorer.map((run, number) => [number, run.name]));
[runs.onchange, groups.onchange] = [showRun, showGroup];
steps.onchange = () => {
  wanted = Number(steps.value);
  showStep();
};
showRun();
