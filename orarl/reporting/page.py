"""Put the page together. Users' text reaches it escaped by Jinja, or as JSON that the script writes out as text."""

import json
from collections.abc import Sequence
from pathlib import Path

import jinja2
from plotly.offline import get_plotlyjs

from orarl.errors import InputError
from orarl.reporting import charts
from orarl.reporting.comparison import Summary
from orarl.reporting.groups import explore
from orarl.reporting.outcome import outcome, wrong_answers
from orarl.reporting.runs import Run, differences, families, find_runs
from orarl.runtime import atomic, redaction

HEADLINE = ("val/score", "reward/mean", "actor/loss", "actor/grad_norm", "actor/entropy", "rollout/length_mean")


def write_report(folders: Sequence[Path], output: Path, steps: int, groups: int) -> Path:
    if output.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--output {output} would not open as a page. End it in .html.")
    if min(steps, groups) < 0:
        raise InputError("--steps and --groups cannot be negative.")
    atomic.write_text(output, render(find_runs(folders), steps, groups))
    return output.absolute()


def render(runs: Sequence[Run], steps: int, groups: int, comparison: Summary | None = None) -> str:
    redaction.learn_environment()
    by_label = comparison.arms if comparison else families(runs)
    metrics = sorted({key for run in runs for row in run.history for key in row} - {"step"})
    sections: dict[str, list[str]] = {}
    for metric in metrics:
        sections.setdefault(metric.partition("/")[0], []).append(metric)
    data = {
        "curves": {metric: charts.curve(metric, by_label) for metric in metrics},
        "time": charts.step_time(runs),
        "comparison": comparison and comparison.curve,
        "explorer": [
            {"name": run.name, "validation": wrong_answers(run), **explore(run, steps, groups)} for run in runs
        ],
    }
    colours = {run.name: charts.colour(number) for number, family in enumerate(by_label.values()) for run in family}
    templates = jinja2.Environment(loader=jinja2.PackageLoader("orarl.reporting", ""), autoescape=True)
    return templates.get_template("page.html").render(
        runs=runs,
        outcomes={run.name: atomic.plain(outcome(run)) for run in runs},
        keys=list(dict.fromkeys(key for run in runs for key in run.settings)),
        comparison=comparison,
        colours=colours,
        legend={label: colours[family[0].name] for label, family in by_label.items()},
        differences=differences(runs),
        headline=[metric for metric in HEADLINE if metric in metrics],
        sections=sections,
        series=charts.series,
        data=json.loads(atomic.to_json(data)),
        plotly=get_plotlyjs(),
    )
