"""Plotly figures, as plain data: a curve for each metric, and where the step's time goes."""

import math
from collections.abc import Sequence
from html import escape  # Plotly reads tags and links in its labels
from typing import Any

import numpy as np

from orarl.reporting.runs import Run

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7a5195", "#666666")
STAGE_COLOURS = "#4c6a92 #8fb1d6 #c9a66b #a3a3a3 #7fae8b #b07aa1 #d98b7a #76b7b2 #9c755f #d9d26b #555555".split()  # noqa: SIM905
MAX_POINTS = 1000
MARGIN = {"l": 50, "r": 10, "t": 10, "b": 35}


def colour(number: int) -> str:
    """Past the palette, hues a golden angle apart."""
    return (
        COLOURS[number] if number < len(COLOURS) else f"hsl({number * 137.508 % 360:.1f}, 70%, {28 + number % 3 * 12}%)"
    )


def series(run: Run, metric: str) -> dict[int, float]:
    return {row["step"]: row[metric] for row in run.history if isinstance(row.get(metric), int | float)}


def curve(metric: str, families: dict[str, list[Run]]) -> dict[str, Any]:
    """At each step, the mean and spread of the seeds that have reached it. A cross marks what was not finite."""
    traces = []
    for number, (label, runs) in enumerate(families.items()):
        at: dict[int, list[float]] = {}
        for row in (row for run in runs for row in run.history if metric in row):
            at.setdefault(row["step"], []).append(row[metric] if isinstance(row[metric], int | float) else math.nan)
        if not at:
            continue
        steps = np.array(sorted(at))
        mean = np.array([sum(at[step]) / len(at[step]) for step in steps])
        shown, line = _telling(mean), {"color": colour(number)}
        x, y, name = steps[shown], mean[shown], escape(label, False)
        if len(runs) > 1:
            spread = np.array([np.std(at[step], ddof=1) if len(at[step]) > 1 else 0.0 for step in x])
            sound = np.isfinite(y)
            edge, upper, lower = x[sound], (y + spread)[sound], (y - spread)[sound]
            band = {"x": [*edge, *edge[::-1]], "y": [*upper, *lower[::-1]], "line": {"width": 0}, "mode": "lines"}
            traces.append(band | {"fill": "toself", "fillcolor": colour(number), "opacity": 0.2, "hoverinfo": "skip"})
        seeds = {"text": [f"seeds: {len(at[step])}" for step in x]} if len(runs) > 1 else {}
        gaps = x[np.isnan(y)]
        mode = "lines+markers" if len(x) < 20 or len(gaps) else "lines"
        traces.append({"x": x, "y": y, "name": name, "line": line, "mode": mode, "marker": {"size": 4}, **seeds})
        if len(gaps):
            crosses = {"x": gaps, "y": [np.nanmin(y) if len(gaps) < len(y) else 0] * len(gaps), "mode": "markers"}
            traces.append(
                crosses
                | {"marker": line | {"symbol": "x", "size": 9}, "hovertemplate": "step %{x}: not finite", "name": name}
            )
    layout = {"margin": MARGIN, "showlegend": False, "xaxis": {"title": {"text": "step", "standoff": 0}}}
    return {"data": traces, "layout": layout | {"hoverlabel": {"namelength": -1}}}


def _telling(values: np.ndarray) -> list[int]:
    """The places that a long curve is drawn from: its ends, and each stretch's least, greatest and first gap."""
    places = {0, len(values) - 1}
    for part in np.array_split(np.arange(len(values)), min(len(values), MAX_POINTS // 2)):
        sound, gaps = part[np.isfinite(values[part])], part[~np.isfinite(values[part])]
        places |= {*gaps[:1], *((sound[values[sound].argmin()], sound[values[sound].argmax()]) if len(sound) else ())}
    return sorted(places)


def step_time(runs: Sequence[Run]) -> dict[str, Any]:
    """Mean seconds per step. A stage that never takes 1% of the step goes under "other"."""

    def seconds(metric: str) -> np.ndarray:
        return np.array([sum(series(run, metric).values()) / max(1, len(series(run, "time/step_s"))) for run in runs])

    names = dict.fromkeys(key for run in runs for row in run.history for key in row if key.startswith("time/"))
    total = seconds("time/step_s")
    stages = {name[5:].removesuffix("_s"): seconds(name) for name in names if name != "time/step_s"}
    stages = {name: times for name, times in stages.items() if (times > total / 100).any()}
    stages["other"] = (total - sum(stages.values())).clip(0)
    bar = {
        "type": "bar",
        "orientation": "h",
        "y": [escape(run.name, False) for run in runs],
        "texttemplate": "%{x:.2f}",
    }
    traces = [bar | {"x": times, "name": escape(name, False)} for name, times in stages.items()]
    axes = {
        "xaxis": {"title": {"text": "seconds per step"}},
        "yaxis": {"automargin": True, "type": "category", "autorange": "reversed"},
    }
    layout = {"barmode": "stack", "margin": MARGIN, "height": 150 + 36 * len(runs)}
    layout["legend"] = {"traceorder": "normal", "orientation": "h", "y": 1, "yanchor": "bottom"}
    return {
        "data": traces,
        "layout": layout | axes | {"colorway": STAGE_COLOURS},
    }
