"""The text that training and evaluation print when they end."""

from typing import Any

from orarl.errors import brief, printable
from orarl.trainer.logs.verdict import judge_run
from orarl.trainer.run.folder import RunFolder

SHOWN_RECORDS = 2
SHOWN_PROMPT = 300  # characters
SHOWN_TEXT = 200  # characters of a label or a response


def run_summary(run: RunFolder) -> str:
    """Return the run's scores, a few responses before and after training, and where its model is.

    The run may be unfinished, or driven by a user's loop, so it may lack a last validation or a model.
    """
    history = run.history()
    validations = [metrics for metrics in history if "val/failures" in metrics]
    lines = [""]
    if validations and "val/score" in validations[-1]:
        lines += _score_lines(run, validations, last_step=history[-1]["step"])
        lines += _example_lines(run, validations[-1]["step"])
        lines.append("")
    elif validations:
        last = validations[-1]
        lines.append(
            f"val/score: none after step {last['step']}, as the reward failed on {last['val/failures']} responses."
        )
        lines.append("Mend it, and run the same command to validate again.")
        lines.append("")

    model = run.path / "model"
    if model.exists():
        lines.append(f"Model: {model}")
    else:
        lines.append(f"There is no model in {model}.")
    return "\n".join(lines)


def _score_lines(run: RunFolder, validations: list[dict[str, Any]], last_step: int) -> list[str]:
    first = validations[0]
    last = validations[-1]
    score = f"{last['val/score']:.3f} after step {last['step']}"
    # `scores` leaves out the validations from before a change of the reward or of the records.
    if first is not last and first["step"] == 0 and first in run.scores():
        score = f"{first['val/score']:.3f} before training, {score}"
    lines = [f"val/score: {score}"]

    verdict = judge_run(run)
    if verdict:
        lines.append(f"{verdict.headline}: {verdict.gain:+.3f}, as a 95% interval over the validation records.")
    if last.get("val/truncated_share"):
        lines.append(f"The token limit cut off {last['val/truncated_share']:.0%} of the responses.")
    if last_step > last["step"]:
        lines.append(f"Training went on to step {last_step}, which has not been validated.")
    return lines


def _example_lines(run: RunFolder, step: int) -> list[str]:
    """Show the first records of a validation. `repr` and `brief` keep control codes from acting on the terminal."""
    before_training = run.answers(0)
    lines = []
    for index, prediction in enumerate(run.answers(step)[:SHOWN_RECORDS]):
        prompt = prediction["prompt"] + prediction.get("episode", {}).get("opening", "")
        if len(prompt) >= SHOWN_PROMPT:
            prompt = "..." + prompt[-SHOWN_PROMPT:]
        lines.append("")
        lines.append(f"  prompt: {prompt!r}")
        if prediction["answer"] is not None:
            lines.append(f"  label:  {brief(prediction['answer'], SHOWN_TEXT)}")
        if index < len(before_training) and before_training[index]["prompt"] == prediction["prompt"]:
            lines.append(f"  before: {brief(before_training[index]['response'], SHOWN_TEXT)}")
        reward = prediction["reward"]["overall"]
        lines.append(f"  after:  {brief(prediction['response'], SHOWN_TEXT)} (reward {reward:.2f})")
    return lines


def evaluation_summary(result: dict[str, Any]) -> str:
    """Return the content of `evaluation.json` as a table, with a line for each task and source."""
    parts = {f"task {name}": part for name, part in result["tasks"].items()}
    parts |= {f"source {name}": part for name, part in result["sources"].items()}
    if len(result["files"]) > 1:
        parts |= {f"file {name}": part for name, part in result["files"].items()}
    parts["all"] = result

    width = max(len(name) for name in parts)
    lines = [f"{'':{width}}    rows   score   ± 95%  parsed  cut off"]
    for name, part in parts.items():
        cells = [
            name.ljust(width),
            f"{part['rows']:6}",
            f"{part['score']:6.3f}",  # A reward may have any scale, so this is no percentage.
            f"{part['score_margin']:6.3f}" if "score_margin" in part else " " * 6,
            f"{part['parsed']:6.1%}",
            f"{part['truncated_share']:7.1%}",
        ]
        pass_rates = {key: value for key, value in part.items() if "@" in key}
        cells += [f"{key} {value:.1%}" for key, value in (part["benchmark"] | pass_rates).items()]
        lines.append("  ".join(cells))
    return printable("\n".join(lines))
