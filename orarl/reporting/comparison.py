"""The table and the chart of a comparison: arms by seeds."""

from collections.abc import Hashable, Mapping, Sequence
from html import escape
from itertools import accumulate
from statistics import fmean
from typing import Any, NamedTuple

from orarl.algorithm.intervals import Interval, paired_difference
from orarl.reporting.charts import MARGIN, colour, series
from orarl.reporting.runs import SEED, Run

NOTE = (
    "Each ± is a 95% interval over the seeds, for these validation records. Differences are paired by seed. Where none "
    "is shown, more seeds may show one."
)


class Summary(NamedTuple):
    """A comparison's result, as cells of text and a Plotly figure."""

    arms: dict[str, list[Run]]
    rows: list[list[str]]  # the first is the header
    curve: dict[str, Any]
    note: str = NOTE

    def text(self) -> str:
        """As Markdown that also reads well in a terminal."""
        rows = [[cell.replace("|", "\\|") for cell in row] for row in self.rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        rows.insert(1, ["-" * width for width in widths])
        lines = ("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows)
        return "\n".join([*lines, "", self.note])


def summarise(families: dict[str, list[Run]], baseline: str, metric: str) -> Summary:
    """Of finished runs, each by its last validation."""

    def last(name: str, key: str) -> dict[Hashable, float]:
        return {run.settings[SEED]: run.history[-1][key] for run in families.get(name, ())}

    rows = [["Arm", metric, "By seed", f"Against {baseline}", "Verdict", "Training seconds", "Reply tokens"]]
    for name, runs in families.items():
        scores = last(name, metric)
        gap = None if name == baseline else paired_difference(scores, last(baseline, metric))
        rows.append(
            [
                name,
                f"{Interval.of(list(scores.values())):.3f}",
                ", ".join(f"{score:.3f}" for score in scores.values()),
                *([f"{gap:+.3f}", gap.verdict] if gap else ["", "baseline" * (name == baseline)]),
                f"{fmean(sum(series(run, 'time/step_s').values()) for run in runs):.0f}",
                f"{fmean(last(name, 'val/length_mean').values()):.1f}",
            ]
        )
    return Summary(families, rows, _against_time(families, metric))


def _against_time(families: Mapping[str, Sequence[Run]], metric: str) -> dict[str, Any]:
    """At each step that all of an arm's seeds validated: their mean training time and score. Dots are single seeds."""
    traces = []
    for number, (name, runs) in enumerate(families.items()):
        points = []
        for run in runs:
            times, scores = {0: 0.0} | series(run, "time/step_s"), series(run, metric)
            clock = dict(zip(times, accumulate(times.values()), strict=True))
            points.append({step: (clock[step], score) for step, score in scores.items()})
        steps = sorted(set(points[0]).intersection(*points))
        x, y = ([fmean(own[step][axis] for own in points) for step in steps] for axis in (0, 1))
        seconds, seen = zip(*(point for own in points for point in own.values()), strict=True)
        marker = {"color": colour(number), "size": 5, "opacity": 0.4}
        traces.append(
            {"x": seconds, "y": seen, "mode": "markers", "marker": marker, "showlegend": False, "hoverinfo": "skip"}
        )
        traces.append({"x": x, "y": y, "mode": "lines", "name": escape(name, False), "line": {"color": colour(number)}})
    axes = {"xaxis": {"title": {"text": "training seconds"}}, "yaxis": {"title": {"text": escape(metric, False)}}}
    return {"data": traces, "layout": {"margin": MARGIN, "height": 320, **axes}}
