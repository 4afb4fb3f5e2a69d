"""Build the page's Plotly figures as plain data. Plotly reads HTML tags in its labels, so each label is escaped."""

import html
import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from orarl.reporting.runs import STEP_TIME, RunLog, metric_names

Figure = dict[str, Any]  # "data", which is a list of traces, and "layout"
Trace = dict[str, Any]

RUN_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7a5195", "#666666")
STAGE_COLOURS = (
    "#4c6a92",
    "#8fb1d6",
    "#c9a66b",
    "#a3a3a3",
    "#7fae8b",
    "#b07aa1",
    "#d98b7a",
    "#76b7b2",
    "#9c755f",
    "#d9d26b",
    "#555555",
)
GOLDEN_ANGLE = 137.508  # Hues that are this many degrees apart never repeat.
MAX_POINTS = 1000  # A longer curve is thinned to about this many.
MARKERS_BELOW = 20  # A curve with fewer points shows each of them.
MAX_SINGLE_TICKS = 10  # Up to this step, Plotly would put ticks between whole steps.
# A curve that equals an earlier one leaves gaps, through which that one shows.
DASHES = ("solid", "dash", "dot", "dashdot")
SYMBOLS = ("circle", "square-open", "diamond-open", "triangle-up-open")
MIN_STAGE_SHARE = 0.01  # of the step's time
MARGIN = {"l": 50, "r": 10, "t": 10, "b": 35}


def run_colour(index: int) -> str:
    """Return a distinct colour for each index, also past the end of the palette."""
    if index < len(RUN_COLOURS):
        return RUN_COLOURS[index]
    hue = index * GOLDEN_ANGLE % 360
    lightness = 28 + 12 * (index % 3)
    return f"hsl({hue:.1f}, 70%, {lightness}%)"


def _escape(label: str) -> str:
    return html.escape(label, quote=False)


def metric_curve(metric: str, seed_groups: Mapping[str, Sequence[RunLog]]) -> Figure:
    """Plot a metric against the step. Each group is the mean and the spread of the seeds that have reached a step."""
    traces = []
    for index, (label, runs) in enumerate(seed_groups.items()):
        traces += _group_traces(metric, runs, _escape(label), index)
    last_step = max((max(trace["x"], default=0) for trace in traces), default=0)
    layout = {
        "margin": MARGIN,
        "showlegend": False,
        "xaxis": {"title": {"text": "step", "standoff": 0}, "dtick": 1 if last_step <= MAX_SINGLE_TICKS else None},
        "shapes": _supervised_spans(seed_groups),
        "hoverlabel": {"namelength": -1},
    }
    return {"data": traces, "layout": layout}


def _supervised_spans(seed_groups: Mapping[str, Sequence[RunLog]]) -> list[dict[str, Any]]:
    """Shade each group's supervised steps in its colour."""
    shapes = []
    for index, runs in enumerate(seed_groups.values()):
        last_step = min(run.last_supervised_step for run in runs)
        if last_step:
            span = {"type": "rect", "x0": 0, "x1": last_step, "yref": "paper", "y0": 0, "y1": 1}
            shapes.append(span | {"fillcolor": run_colour(index), "opacity": 0.08, "line": {"width": 0}})
    return shapes


def _group_traces(metric: str, runs: Sequence[RunLog], name: str, index: int) -> list[Trace]:
    colour = run_colour(index)
    values_by_step = _values_by_step(metric, runs)
    if not values_by_step:
        return []
    steps = np.array(sorted(values_by_step))
    means = np.array([sum(values_by_step[step]) / len(values_by_step[step]) for step in steps])
    shown = _thin_out(means)
    steps = steps[shown]
    means = means[shown]

    has_gaps = np.isnan(means).any()
    line = {
        "x": steps,
        "y": means,
        "name": name,
        "line": {"color": colour, "dash": DASHES[index % len(DASHES)]},
        "mode": "lines+markers" if len(steps) < MARKERS_BELOW or has_gaps else "lines",
        "marker": {"size": 6, "symbol": SYMBOLS[index % len(SYMBOLS)]},
    }
    traces = []
    if len(runs) > 1:
        line["text"] = [f"seeds: {len(values_by_step[step])}" for step in steps]
        deviations = np.array([_standard_deviation(values_by_step[step]) for step in steps])
        traces.append(_spread_band(steps, means, deviations, colour))
    traces.append(line)
    if has_gaps:
        traces.append(_gap_crosses(steps, means, name, colour))
    return traces


def _values_by_step(metric: str, runs: Sequence[RunLog]) -> dict[int, list[float]]:
    """Collect the runs' values at each step. One that was not finite is stored as null, and is NaN here."""
    values_by_step: dict[int, list[float]] = {}
    for run in runs:
        for row in run.history:
            if metric in row:
                value = row[metric] if isinstance(row[metric], int | float) else math.nan
                values_by_step.setdefault(row["step"], []).append(value)
    return values_by_step


def _standard_deviation(values: Sequence[float]) -> float:
    return float(np.std(values, ddof=1)) if len(values) > 1 else 0.0


def _thin_out(values: np.ndarray) -> list[int]:
    """Return the indices to draw: both ends, and of each bucket the minimum, the maximum and the first gap.

    Taking every n-th point would hide the spikes, which are what a reader looks for.
    """
    indices = {0, len(values) - 1}
    bucket_count = min(len(values), MAX_POINTS // 2)
    for bucket in np.array_split(np.arange(len(values)), bucket_count):
        is_finite = np.isfinite(values[bucket])
        finite = bucket[is_finite]
        gaps = bucket[~is_finite]
        if len(finite):
            indices.add(finite[values[finite].argmin()])
            indices.add(finite[values[finite].argmax()])
        if len(gaps):
            indices.add(gaps[0])
    return sorted(indices)


def _spread_band(steps: np.ndarray, means: np.ndarray, deviations: np.ndarray, colour: str) -> Trace:
    """Return a polygon that runs forwards along the band's upper edge, and back along the lower one."""
    is_finite = np.isfinite(means)
    edge_steps = steps[is_finite]
    upper = (means + deviations)[is_finite]
    lower = (means - deviations)[is_finite]
    return {
        "x": [*edge_steps, *edge_steps[::-1]],
        "y": [*upper, *lower[::-1]],
        "line": {"width": 0},
        "mode": "lines",
        "fill": "toself",
        "fillcolor": colour,
        "opacity": 0.2,
        "hoverinfo": "skip",
    }


def _gap_crosses(steps: np.ndarray, means: np.ndarray, name: str, colour: str) -> Trace:
    """Mark each step whose value was not finite with a cross, at the height of the curve's minimum."""
    is_gap = np.isnan(means)
    gap_steps = steps[is_gap]
    height = 0 if is_gap.all() else np.nanmin(means)
    return {
        "x": gap_steps,
        "y": [height] * len(gap_steps),
        "mode": "markers",
        "marker": {"color": colour, "symbol": "x", "size": 9},
        "hovertemplate": "step %{x}: not finite",
        "name": name,
    }


def step_time_bars(runs: Sequence[RunLog]) -> Figure:
    """Plot each run's mean seconds per step, by stage. A stage that is brief in every run counts as "other"."""
    step_seconds = _seconds_per_step(STEP_TIME, runs)
    stage_seconds = {}
    for metric in metric_names(runs):
        if not metric.startswith("time/") or metric == STEP_TIME:
            continue
        seconds = _seconds_per_step(metric, runs)
        if (seconds > MIN_STAGE_SHARE * step_seconds).any():
            stage = metric.removeprefix("time/").removesuffix("_s")
            stage_seconds[stage] = seconds
    stage_seconds["other"] = (step_seconds - sum(stage_seconds.values())).clip(0)

    run_names = [_escape(run.name) for run in runs]
    traces = [
        {
            "type": "bar",
            "orientation": "h",
            "x": seconds,
            "y": run_names,
            "name": _escape(stage),
            "texttemplate": "%{x:.2f}",
        }
        for stage, seconds in stage_seconds.items()
    ]
    layout = {
        "barmode": "stack",
        "margin": MARGIN,
        "height": 150 + 36 * len(runs),
        "legend": {"traceorder": "normal", "orientation": "h", "y": 1, "yanchor": "bottom"},
        "xaxis": {"title": {"text": "seconds per step"}},
        "yaxis": {"automargin": True, "type": "category", "autorange": "reversed"},
        "colorway": STAGE_COLOURS,
    }
    return {"data": traces, "layout": layout}


def _seconds_per_step(metric: str, runs: Sequence[RunLog]) -> np.ndarray:
    """Return a timer's mean in each run, over all of the run's steps, including those that skipped the stage."""
    means = []
    for run in runs:
        step_count = max(1, len(run.series(STEP_TIME)))
        means.append(sum(run.series(metric).values()) / step_count)
    return np.array(means)


class TimedScore(NamedTuple):
    """A validation's score, and the training time up to it."""

    seconds: float
    score: float


def score_against_time(metric: str, arms: Mapping[str, Sequence[RunLog]]) -> Figure:
    """Plot a validation metric against training time, with a dot for each seed and a line for each arm's mean."""
    traces = []
    for index, (name, runs) in enumerate(arms.items()):
        colour = run_colour(index)
        by_seed = [_timed_scores(metric, run) for run in runs]
        traces.append(_seed_dots(by_seed, colour))
        traces.append(_mean_line(by_seed, _escape(name), colour))
    layout = {
        "margin": MARGIN,
        "height": 320,
        "xaxis": {"title": {"text": "training seconds"}},
        "yaxis": {"title": {"text": _escape(metric)}},
    }
    return {"data": traces, "layout": layout}


def _timed_scores(metric: str, run: RunLog) -> dict[int, TimedScore]:
    elapsed = 0.0
    elapsed_by_step = {0: elapsed}
    for step, seconds in run.series(STEP_TIME).items():
        elapsed += seconds
        elapsed_by_step[step] = elapsed
    return {step: TimedScore(elapsed_by_step[step], score) for step, score in run.series(metric).items()}


def _seed_dots(by_seed: Sequence[dict[int, TimedScore]], colour: str) -> Trace:
    points: list[TimedScore] = []
    for by_step in by_seed:
        points += by_step.values()
    return {
        "x": [point.seconds for point in points],
        "y": [point.score for point in points],
        "mode": "markers",
        "marker": {"color": colour, "size": 5, "opacity": 0.4},
        "showlegend": False,
        "hoverinfo": "skip",
    }


def _mean_line(by_seed: Sequence[dict[int, TimedScore]], name: str, colour: str) -> Trace:
    """Return the line through the steps at which every seed was validated."""
    mean_seconds = []
    mean_scores = []
    for step in sorted(by_seed[0]):
        if all(step in by_step for by_step in by_seed):
            mean_seconds.append(fmean(by_step[step].seconds for by_step in by_seed))
            mean_scores.append(fmean(by_step[step].score for by_step in by_seed))
    return {"x": mean_seconds, "y": mean_scores, "mode": "lines", "name": name, "line": {"color": colour}}
