// Draws the report's charts and runs its explorer, from the JSON that page.py embeds in the page.
// Jinja includes this file, so it must hold none of Jinja's delimiters.
"use strict";

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const runMenu = byId("run");
const stepMenu = byId("step");
const groupMenu = byId("group");

const BOX_SCALE = 1000; // Boxes are in thousandths of the frame.
const BOX_TOLERANCE_S = 0.5; // A box with a time is drawn on the frames that are at most this far from it.
const MENU_PROMPT_LENGTH = 70;
const DROP_REASONS = {
  oracle_fallback: "the samples already differ in reward, or are as good",
  reward: "it could not be scored",
  variance_filter: "the group's rewards do not vary",
  refill: "the batch was filled without it",
};
const WRONG_RESPONSES_AT_A_TIME = 20;
const TERMS = {
  oracle: "is the record's label, written as one more response.",
  advantage: "is how much better a response is than its group. The update moves toward it if that is positive.",
  kept: "means that the row reached the update.",
  selection:
    "keeps the oracle, and a set number of the rows with the most positive and with the most negative advantage. " +
    "Places that one sign cannot fill go to the other, and ties go to the earlier row.",
  "MaxEnt factor": "multiplies the advantage, to shift weight toward the better samples.",
  SFT: "marks a supervised step, which samples nothing and imitates the label.",
};

// ---- Elements

// Creates an element. A string among the children becomes a text node, so nothing is ever parsed as HTML.
function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter((child) => child !== null && child !== undefined));
  return node;
}

function muted(text) {
  return element("div", { className: "muted" }, text);
}

function formatLabel(label) {
  if (label === null) {
    return "–";
  }
  return typeof label === "string" ? label : JSON.stringify(label);
}

function formatNumber(value) {
  return typeof value === "number" ? value.toFixed(3) : "–";
}

// Shows a long text by its two ends, with a button for the rest.
function foldedText(text, { className = "", limit = 1200 } = {}) {
  const node = element("div", { className: `text ${className}` }, text);
  const characters = [...text]; // Slicing the string itself could split a surrogate pair.
  if (characters.length > 1.5 * limit) {
    const head = characters.slice(0, limit / 2).join("");
    const tail = characters.slice(-limit / 2).join("");
    const button = element("button", {}, `Show ${characters.length - limit} more characters`);
    button.onclick = () => node.replaceChildren(text);
    node.replaceChildren(head, "\n", button, "\n", tail);
  }
  return node;
}

// A column has a `title`, a function `content` of the row, and optionally a `className`.
function table(columns, rows, rowProperties = () => ({})) {
  const titles = columns.map(({ title, className = "" }) => element("th", { className }, title));
  const head = element("thead", {}, element("tr", {}, ...titles));
  const body = element("tbody", {});
  rows.forEach((row, index) => {
    const cells = columns.map((column) => tableCell(column, row));
    body.append(element("tr", rowProperties(row, index), ...cells));
  });
  return element("table", { className: "responses" }, head, body);
}

function tableCell({ title, className = "", content }, row) {
  const cell = element("td", { className }, content(row));
  cell.dataset.title = title; // A phone shows this in place of the table's head.
  return cell;
}

// ---- Charts

function plot(node, figure) {
  // Dragging zooms only with a mouse, because a finger must scroll the page.
  const isTouchScreen = matchMedia("(pointer: coarse), (max-width: 700px)").matches;
  // Plotly changes what it is given, and a headline metric is plotted twice.
  const { data: traces, layout } = structuredClone(figure);
  layout.dragmode = isTouchScreen ? false : "zoom";
  Plotly.newPlot(node, traces, layout, { displayModeBar: false, responsive: true });
}

function plotCurves(parent) {
  for (const node of parent.querySelectorAll(".chart:empty")) {
    plot(node, data.curves[node.dataset.metric]);
  }
}

function showCharts() {
  if (byId("headline")) {
    plotCurves(byId("headline"));
  }
  // A run has hundreds of metrics, so a section is plotted only when it is opened.
  for (const section of document.querySelectorAll(".more")) {
    section.ontoggle = () => plotCurves(section);
  }
  if (data.comparison) {
    plot(byId("against-time"), data.comparison);
  }
  plot(byId("time"), data.time);
}

// ---- Frames, boxes and time spans

// Creates a rectangle whose sides are given as shares of its parent, such as { left: 0.1, width: 0.5 }.
function rectangle(className, sides) {
  const node = element("div", { className });
  for (const [side, share] of Object.entries(sides)) {
    const clamped = Math.max(0, Math.min(1, share));
    node.style[side] = `${100 * clamped}%`;
  }
  return node;
}

// Returns the box among the marks that is nearest in time to the frame, or null if none is near enough.
function boxOnFrame(frame, marks, className) {
  const distance = ([time]) => (time === null || frame.time === null ? 0 : Math.abs(time - frame.time));
  const nearBoxes = (marks?.boxes ?? []).filter((box) => distance(box) <= BOX_TOLERANCE_S);
  if (nearBoxes.length === 0) {
    return null;
  }
  nearBoxes.sort((a, b) => distance(a) - distance(b));
  const [, corners] = nearBoxes[0];
  const [x1, y1, x2, y2] = corners.map((value) => value / BOX_SCALE);
  return rectangle(`box ${className}`, { left: x1, top: y1, width: x2 - x1, height: y2 - y1 });
}

function frameFigure(group, frame) {
  const image = element("img", { src: `data:image/jpeg;base64,${frame.jpeg}`, alt: "A frame that the model saw" });
  const trueBox = boxOnFrame(frame, group.truth, "true");
  const sampledBoxes = group.rows.map((row, index) => (row.oracle ? null : boxOnFrame(frame, row.marks, `row${index}`)));
  const picture = element("div", { className: "frame" }, image, trueBox, ...sampledBoxes);
  const caption = element("figcaption", {}, frame.time === null ? "" : `${frame.time.toFixed(1)} s`);
  return element("figure", {}, picture, caption);
}

function highlightBoxes(rowIndex, isHighlighted) {
  for (const box of document.querySelectorAll(`.row${rowIndex}`)) {
    box.classList.toggle("shown", isHighlighted);
  }
}

// Draws a row's time span under the label's. All rows of a group share one scale, which fits the clip and every span.
function spanBars(group, row) {
  const spanEnds = group.rows.map((other) => other.marks?.span?.[1] ?? 0);
  const axisEnd = Math.max(group.duration, group.truth.span[1], ...spanEnds) || 1;
  const bar = ([start, end], className) => rectangle(className, { left: start / axisEnd, right: 1 - end / axisEnd });

  const track = element("div", { className: "track" }, bar(group.truth.span, "span true"));
  if (row.marks?.span) {
    track.append(bar(row.marks.span, "span"));
  }
  const endLabel = `${Number(axisEnd.toPrecision(4))} s`;
  const axis = element("div", { className: "axis" }, element("span", {}, "0"), element("span", {}, endLabel));
  return element("div", {}, track, axis);
}

// ---- Responses

function responseView(row) {
  return row.episode ? episodeView(row.episode) : foldedText(row.response);
}

function episodeView(episode) {
  const node = element("div", {});
  const addTurn = (title, text, className) => {
    node.append(element("div", { className: "turn" }, muted(title), foldedText(text, { className })));
  };
  if (episode.opening) {
    addTurn("The environment opens", episode.opening, "result");
  }
  episode.turns.forEach((turn, index) => {
    if (turn.request) {
      addTurn(`The agent's call ${index + 1}`, turn.request, "result");
    }
    addTurn(`Turn ${index + 1}`, turn.text, "");
    // A turn holds the result of its first tool call itself, and lists any further calls under `more`.
    for (const call of [turn, ...(turn.more ?? [])]) {
      if (call.result !== null) {
        addTurn("Result", call.result, "result");
      }
    }
  });
  if (episode.stopped) {
    node.append(muted("(stopped by a limit)"));
  }
  if (episode.failure) {
    node.append(muted(`(the episode failed: ${episode.failure})`));
  }
  return node;
}

// ---- The wrong responses of the last validation

function promptView(prediction) {
  const fileAndRow = prediction.row.split("/").pop();
  return element("div", {}, foldedText(prediction.prompt, { limit: 200 }), muted(fileAndRow));
}

function scoredResponseView(prediction) {
  let note = `reward ${formatNumber(prediction.reward?.overall)}`;
  if (prediction.truncated) {
    note += ", cut off";
  }
  return element("div", {}, responseView(prediction), muted(note));
}

function validationColumns(validation) {
  const columns = [
    { title: "Prompt", className: "whole", content: promptView },
    { title: "Label", className: "whole", content: (row) => foldedText(formatLabel(row.answer), { limit: 400 }) },
  ];
  if (validation.predictions[0].before) {
    const title = validation.first_step === 0 ? "Before training" : `Step ${validation.first_step}`;
    columns.push({ title, className: "whole", content: (row) => scoredResponseView(row.before) });
  }
  columns.push({ title: `Step ${validation.last_step}`, className: "whole", content: scoredResponseView });
  return columns;
}

function showWrongResponses(limit) {
  const { validation } = selectedRun();
  const wrong = validation.predictions ?? [];
  const shown = wrong.slice(0, limit);
  let text = `${wrong.length} of ${validation.record_count} are wrong at step ${validation.last_step}.`;
  if (!validation.record_count) {
    text = validation.is_missing ? "The run's validation responses are not in its samples/." : "This run has no validation.";
  }
  byId("wrong-count").textContent = text;
  byId("wrong-responses").replaceChildren(shown.length > 0 ? table(validationColumns(validation), shown) : "");

  const more = byId("more-wrong");
  more.hidden = shown.length === wrong.length;
  more.textContent = `These ${shown.length} have the lowest reward. Show more`;
  more.onclick = () => showWrongResponses(4 * limit);
}

// ---- A training group

// Says why selection kept other rows of the group, and not this one.
function selectionReason(row, group) {
  const advantage = row.advantage_at_selection;
  const kept = group.rows.filter((other) => !other.oracle && other.dropped_by !== "selection");
  const keptAdvantages = kept.map((other) => other.advantage_at_selection);
  if (keptAdvantages.includes(advantage)) {
    return "it tied with an earlier row";
  }
  if (advantage === 0) {
    return "its advantage is 0";
  }
  const sign = advantage > 0 ? "positive" : "negative";
  const hasKeptSign = keptAdvantages.some((other) => other * advantage > 0);
  return hasKeptSign ? `stronger rows took the ${sign} places` : `there is no place for a ${sign} row`;
}

function describeFate(row, group) {
  if (row.kept) {
    return row.advantage === 0 ? "kept, but its advantage is 0" : "kept";
  }
  const reason = row.dropped_by === "selection" ? selectionReason(row, group) : DROP_REASONS[row.dropped_by];
  return reason ? `dropped by ${row.dropped_by}: ${reason}` : `dropped by ${row.dropped_by}`;
}

function groupColumns(group) {
  const numberColumn = (title, value) => ({ title, className: "number", content: (row) => formatNumber(value(row)) });
  const columns = [
    { title: "Row", content: (row) => (row.oracle ? "oracle" : String(row.sample)) },
    { title: "Response", className: "whole", content: responseView },
  ];
  if (group.truth?.span) {
    columns.push({ title: "Span", className: "whole", content: (row) => spanBars(group, row) });
  }
  columns.push(numberColumn("Reward", (row) => row.reward));
  if (group.rows.some((row) => "advantage_at_selection" in row)) {
    columns.push(numberColumn("Advantage at selection", (row) => row.advantage_at_selection));
  }
  columns.push(numberColumn("Final advantage", (row) => (row.kept ? row.advantage : null)));
  if (group.rows.some((row) => "maxent_factor" in row)) {
    columns.push(numberColumn("MaxEnt factor", (row) => row.maxent_factor));
  }
  columns.push({ title: "Fate", content: (row) => describeFate(row, group) });
  return columns;
}

// Explains the terms that this group's table uses.
function termList(group) {
  const isUsed = {
    SFT: isSupervised(stepMenu.value),
    oracle: group.rows.some((row) => row.oracle),
    advantage: true,
    kept: true,
    selection: group.rows.some((row) => "advantage_at_selection" in row),
    "MaxEnt factor": group.rows.some((row) => "maxent_factor" in row),
  };
  const entry = (term) => element("div", {}, element("dt", {}, term), element("dd", {}, TERMS[term]));
  const terms = Object.keys(isUsed).filter((term) => isUsed[term]);
  return element("dl", { id: "terms" }, ...terms.map(entry));
}

function groupTable(group) {
  const rowProperties = (row, index) => ({
    className: `${row.oracle ? "oracle" : ""} ${row.kept ? "" : "dropped"}`,
    onmouseenter: () => highlightBoxes(index, true),
    onmouseleave: () => highlightBoxes(index, false),
  });
  const node = table(groupColumns(group), group.rows, rowProperties);
  node.id = "rows";
  return element("div", { className: "wide" }, node);
}

function hasEqualRewards(rows) {
  return rows.length > 1 && rows.every((row) => "reward" in row && row.reward === rows[0].reward);
}

function showGroup() {
  const explorer = byId("explorer");
  const group = selectedGroups()[groupMenu.value];
  if (!group) {
    explorer.replaceChildren(muted("This run's samples/ has no training groups."));
    return;
  }

  const prompt = foldedText(group.prompt, { className: "prompt" });
  prompt.id = "prompt";
  const label = element("bdi", { className: "text" }, formatLabel(group.answer));
  const fileAndRow = element("span", { className: "muted" }, ` · ${group.row}`);
  explorer.replaceChildren(prompt, element("p", {}, "Label: ", label, fileAndRow));

  const frames = group.frames ?? [];
  explorer.append(element("div", { id: "frames" }, ...frames.map((frame) => frameFigure(group, frame))));
  const hasDrawings = group.truth?.span || (group.truth?.boxes && frames.length > 0);
  const colourKey = hasDrawings ? "Green is the label, and orange a prediction." : null;
  explorer.append(element("p", { className: "muted" }, group.note, colourKey));

  if (hasEqualRewards(group.rows)) {
    const text = "This group carries no signal: all its rows have the same reward.";
    explorer.append(element("p", { id: "flat", className: "alert" }, text));
  }
  explorer.append(termList(group), groupTable(group));
}

// ---- The menus

// When the reader switches runs, the step stays, or becomes the nearest that the new run has. At first it is the last.
let wantedStep = Number.MAX_SAFE_INTEGER;

function selectedRun() {
  return data.explorer[runMenu.value];
}

function isSupervised(step) {
  return Number(step) <= selectedRun().last_supervised_step;
}

function selectedGroups() {
  return selectedRun().steps[stepMenu.value] ?? [];
}

function showStep() {
  const run = selectedRun();
  const groups = selectedGroups();
  const previousIndex = groupMenu.selectedIndex;
  const title = (group, index) => `${index + 1}: ${group.prompt.slice(0, MENU_PROMPT_LENGTH)}`;
  groupMenu.replaceChildren(...groups.map((group, index) => new Option(title(group, index), index)));
  groupMenu.selectedIndex = Math.max(0, Math.min(previousIndex, groups.length - 1));

  const groupCount = run.group_counts[stepMenu.value] ?? 0;
  byId("left-out").textContent =
    `This page holds ${stepMenu.length} of the run's ${run.step_count} steps with samples, and ` +
    `${groups.length} of this step's ${groupCount} groups. --steps and --groups set that.`;
  showGroup();
}

function showRun() {
  const steps = Object.keys(selectedRun().steps);
  stepMenu.replaceChildren(...steps.map((step) => new Option(isSupervised(step) ? `${step} (SFT)` : step, step)));
  steps.sort((a, b) => Math.abs(a - wantedStep) - Math.abs(b - wantedStep));
  stepMenu.value = steps[0];
  showWrongResponses(WRONG_RESPONSES_AT_A_TIME);
  showStep();
}

showCharts();
runMenu.replaceChildren(...data.explorer.map((run, index) => new Option(run.name, index)));
runMenu.onchange = showRun;
groupMenu.onchange = showGroup;
stepMenu.onchange = () => {
  wantedStep = Number(stepMenu.value);
  showStep();
};
showRun();
