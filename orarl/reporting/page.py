"""Put the report together as one HTML file.

Text from users and models reaches the page only escaped by Jinja, or as JSON that `page.js` inserts as text.
"""

import json
from collections.abc import Sequence
from pathlib import Path

import jinja2
from plotly.offline import get_plotlyjs

from orarl import redaction
from orarl.errors import InputError
from orarl.reporting import charts
from orarl.reporting.arm_table import ArmTable
from orarl.reporting.groups import sample_groups
from orarl.reporting.outcome import describe_outcome, wrong_responses
from orarl.reporting.runs import RunLog, differing_keys, find_runs, group_seeds, metric_names, setting_keys
from orarl.runtime import atomic

HEADLINE_METRICS = (
    "val/score",
    "reward/mean",
    "actor/loss",
    "actor/grad_norm",
    "actor/entropy",
    "rollout/length_mean",
)


def write_report(folders: Sequence[Path], output: Path, steps: int, groups: int) -> Path:
    """Write the page about the runs in these folders, and return its absolute path."""
    if output.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--output {output} would not open as a page. End it in .html.")
    if steps < 0 or groups < 0:
        raise InputError("--steps and --groups cannot be negative.")
    atomic.write_text(output, render(find_runs(folders), steps, groups))
    return output.absolute()


def render(runs: Sequence[RunLog], steps: int, groups: int, comparison: ArmTable | None = None) -> str:
    """Return the page. Its explorer holds `groups` groups of each of `steps` steps of every run."""
    redaction.register_environment()
    seed_groups = comparison.arms if comparison else group_seeds(runs)
    metrics = sorted(metric_names(runs))

    script_data = {
        "curves": {metric: charts.metric_curve(metric, seed_groups) for metric in metrics},
        "time": charts.step_time_bars(runs),
        "comparison": charts.score_against_time(comparison.metric, comparison.arms) if comparison else None,
        "explorer": [
            {
                "name": run.name,
                "last_supervised_step": run.last_supervised_step,
                "validation": wrong_responses(run),
                **sample_groups(run, steps, groups),
            }
            for run in runs
        ],
    }

    legend = {}
    run_colours = {}
    for index, (label, members) in enumerate(seed_groups.items()):
        legend[label] = charts.run_colour(index)
        for run in members:
            run_colours[run.name] = legend[label]

    metrics_by_section: dict[str, list[str]] = {}
    for metric in metrics:
        section, _, _ = metric.partition("/")
        metrics_by_section.setdefault(section, []).append(metric)

    templates = jinja2.Environment(loader=jinja2.PackageLoader("orarl.reporting", ""), autoescape=True)
    # Passing through `atomic` hides secrets, and makes NumPy's values and NaN fit for JSON.
    return templates.get_template("page.html").render(
        runs=runs,
        outcomes={run.name: atomic.to_plain(describe_outcome(run)) for run in runs},
        comparison=comparison,
        legend=legend,
        run_colours=run_colours,
        setting_keys=setting_keys(runs),
        differing_keys=differing_keys(runs),
        headline_metrics=[metric for metric in HEADLINE_METRICS if metric in metrics],
        metrics_by_section=metrics_by_section,
        script_data=json.loads(atomic.to_json(script_data)),
        plotly=get_plotlyjs(),
    )
