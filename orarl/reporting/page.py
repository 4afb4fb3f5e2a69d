"""Put the page together. Users' text reaches it escaped by Jinja, or as JSON that the script writes out as text."""

import json
from collections.abc import Sequence

import jinja2
from plotly.offline import get_plotlyjs

from orarl import atomic, redaction
from orarl.reporting import charts
from orarl.reporting.groups import explore
from orarl.reporting.runs import Run, differences, families

HEADLINE = ("val/score", "reward/mean", "actor/loss", "actor/grad_norm", "actor/entropy", "rollout/length_mean")


def render(runs: Sequence[Run], steps: int, groups: int) -> str:
    redaction.learn_environment()
    by_label = families(runs)
    metrics = sorted({key for run in runs for row in run.history for key in row} - {"step"})
    sections: dict[str, list[str]] = {}
    for metric in metrics:
        sections.setdefault(metric.partition("/")[0], []).append(metric)
    data = {
        "curves": {metric: charts.curve(metric, by_label) for metric in metrics},
        "time": charts.step_time(runs),
        "explorer": [{"name": run.name, "steps": explore(run, steps, groups)} for run in runs],
    }
    colours = {run.name: charts.colour(number) for number, family in enumerate(by_label.values()) for run in family}
    templates = jinja2.Environment(loader=jinja2.PackageLoader("orarl.reporting", ""), autoescape=True)
    return templates.get_template("page.html").render(
        runs=runs,
        colours=colours,
        legend={label: colours[family[0].name] for label, family in by_label.items()},
        differences=differences(runs),
        headline=[metric for metric in HEADLINE if metric in metrics],
        sections=sections,
        series=charts.series,
        data=json.loads(atomic.to_json(data)),
        plotly=get_plotlyjs(),
    )
