"""Plotly figures, as plain data: a curve for each metric, and where the step's time goes."""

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
    return COLOURS[number % len(COLOURS)]


def series(run: Run, metric: str) -> dict[int, float]:
    return {row["step"]: row[metric] for row in run.history if isinstance(row.get(metric), int | float)}


def curve(metric: str, families: dict[str, list[Run]]) -> dict[str, Any]:
    """Several seeds give their mean and standard deviation, at the steps that all have reached."""
    traces = []
    for number, (label, runs) in enumerate(families.items()):
        values = [series(run, metric) for run in runs]
        if not (steps := sorted(set(values[0]).intersection(*values))):
            continue
        table = np.array([steps, *([own[step] for step in steps] for own in values)], dtype=float)
        x, *seeds = np.array([part.mean(1) for part in np.array_split(table, min(len(steps), MAX_POINTS), 1)]).T
        mean, line = np.mean(seeds, 0), {"color": colour(number)}
        if len(runs) > 1:
            spread = np.std(seeds, 0, ddof=1)
            band = {"x": [*x, *x[::-1]], "y": [*(mean + spread), *(mean - spread)[::-1]], "line": {"width": 0}}
            traces.append(
                band
                | {"mode": "lines", "fill": "toself", "fillcolor": colour(number), "opacity": 0.2, "hoverinfo": "skip"}
            )
        mode = "lines+markers" if len(x) < 20 else "lines"
        traces.append({"x": x, "y": mean, "name": escape(label, False), "line": line, "mode": mode})
    layout = {"margin": MARGIN, "showlegend": False, "xaxis": {"title": {"text": "step", "standoff": 0}}}
    return {"data": traces, "layout": layout | {"hoverlabel": {"namelength": -1}}}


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
    layout = {"barmode": "stack", "margin": MARGIN, "height": 90 + 36 * len(runs), "legend": {"traceorder": "normal"}}
    return {
        "data": traces,
        "layout": layout | axes | {"colorway": STAGE_COLOURS},
    }
