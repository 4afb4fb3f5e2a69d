"""The text that training and evaluation print when they end."""

from statistics import fmean
from typing import Any

from orarl.errors import brief, printable
from orarl.trainer.logs.verdict import judge_run
from orarl.trainer.run.folder import RunFolder, prompt_ids_of

SHOWN_RECORDS = 2
SHOWN_PROMPT = 300  # characters
SHOWN_TEXT = 200  # characters of a label or a response
SHOWN_CONSTANT = 40  # characters
SHOWN_MISLABELS = 5


def run_summary(run: RunFolder) -> str:
    """Return the run's scores, a few responses before and after training, and where its model is.

    The run may be unfinished, or driven by a user's loop, so it may lack a last validation or a model.
    """
    reported = run.reported_validation()
    lines = [""]
    if reported and "val/score" in reported:
        lines += _score_lines(run, reported)
        lines += _example_lines(run, reported["step"])
        lines.append("")
    elif reported:
        failures = reported["val/failures"]
        lines.append(f"val/score: none after step {reported['step']}, as the reward failed on {failures} responses.")
        lines.append("Mend it, and run the same command to validate again.")
        lines.append("")

    model = run.path / "model"
    if model.exists():
        lines.append(f"Model: {model}")
    else:
        lines.append(f"There is no model in {model}.")
    return "\n".join(lines)


def _score_lines(run: RunFolder, reported: dict[str, Any]) -> list[str]:
    scores = run.scores()  # without the validations from before a change of the reward or of the records
    score = f"{reported['val/score']:.3f} after step {reported['step']}"
    if reported["step"] > 0 and scores[0]["step"] == 0:
        score = f"{scores[0]['val/score']:.3f} before training, {score}"
    lines = [f"val/score: {score}", *_phase_lines(run, reported)]

    constant = run.constant_response()
    if constant:
        response = brief(constant.response, SHOWN_CONSTANT)
        lines.append(f"The best constant response, {response}, scores {fmean(constant.scores):.3f}.")
    verdict = judge_run(run)
    if verdict and verdict.choices > 1:
        lines.append(
            f"Step {verdict.step} is exported, of {verdict.choices} that were validated. Cross-validated, that choice "
            f"scores {verdict.score:.3f}."
        )
    best = run.checkpoints.best()
    if best and best.step < best.latest_tie == reported["step"]:
        lines.append(f"Step {best.step} scored {best.score:.3f}, but a lead that small may be luck.")
    if verdict:
        lines.append(f"{verdict.headline}: {verdict.difference:+.3f}, as a 95% interval over the validation records.")
    if reported.get("val/truncated_share"):
        lines.append(f"The token limit cut off {reported['val/truncated_share']:.0%} of the responses.")
    last = run.history()[-1]
    if "val/failures" not in last:
        lines.append(f"Training went on to step {last['step']}, which has not been validated.")
    return lines


def _phase_lines(run: RunFolder, reported: dict[str, Any]) -> list[str]:
    """Give the scores at the end of SFT and of RL, if the run has had both."""
    length = run.metadata.length
    sft_steps = length.supervised_steps if length else 0
    scores = {row["step"]: row["val/score"] for row in run.scores()}
    last_step = max(scores)
    if not sft_steps or sft_steps not in scores or last_step == sft_steps:
        return []
    lines = [
        f"It was {scores[sft_steps]:.3f} after SFT, at step {sft_steps}, and {scores[last_step]:.3f} after RL, at step "
        f"{last_step}."
    ]
    best_of_sft = max(score for step, score in scores.items() if step <= sft_steps)
    if reported["step"] > sft_steps and best_of_sft > scores[sft_steps]:
        lines.append(f"At its best step, SFT scored {best_of_sft:.3f}.")
    if reported["step"] <= sft_steps:
        outcome = "lost ground" if scores[last_step] < scores[sft_steps] else "added nothing"
        lines.append(f"RL {outcome}, so the model is from SFT.")
    return lines


def _example_lines(run: RunFolder, step: int) -> list[str]:
    """Show the first prompts of a validation. `repr` and `brief` keep control codes from acting on the terminal."""
    before_training = run.answers(0)
    predictions = run.answers(step)
    first_of_each_prompt = sorted(set(prompt_ids_of(predictions)))
    lines = []
    for index in first_of_each_prompt[:SHOWN_RECORDS]:
        prediction = predictions[index]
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
    """Return the content of `evaluation.json` as a table. Of several tasks, sources or files, each gets a line."""
    parts = {}
    for kind in ("task", "source", "file"):
        for name, part in result[f"{kind}s"].items():
            if part["rows"] < result["rows"]:
                parts[f"{kind} {name}"] = part
    parts["all"] = result

    rows = {name: _evaluation_cells(part) for name, part in parts.items()}
    headings = list(dict.fromkeys(heading for cells in rows.values() for heading in cells))
    table = [["", *headings]]
    for name, cells in rows.items():
        table.append([name, *(cells.get(heading, "") for heading in headings)])
    lines = _aligned(table)
    for part in result["tasks"].values():
        lines += [f"{value:6.1%}  {name}" for name, value in part["benchmark"].items() if _is_phrase(name)]
    if "records" in result:
        lines += _record_lines(result["records"], result["likely_mislabels"])
    return printable("\n".join(lines))


def _evaluation_cells(part: dict[str, Any]) -> dict[str, str]:
    """Return the figures of one task or source, by the heading of their column."""
    cells = {
        "rows": str(part["rows"]),
        "score": f"{part['score']:.3f}",  # A reward may have any scale, so this is no percentage.
        "± 95%": f"{part['score_margin']:.3f}" if "score_margin" in part else "",
        "parsed": f"{part['parsed']:.1%}",
        "cut off": f"{part['truncated_share']:.1%}",
    }
    pass_rates = {key: value for key, value in part.items() if "@" in key}
    shares = part["benchmark"] | pass_rates
    return cells | {key: f"{value:.1%}" for key, value in shares.items() if not _is_phrase(key)}


def _is_phrase(name: str) -> bool:
    """A figure such as `billing taken for repair` is too long for a heading, and gets a line below the table."""
    return " " in name


def _aligned(table: list[list[str]]) -> list[str]:
    """Return a table's lines, with the first column on the left and the others on the right."""
    name_width, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    return ["  ".join([name.ljust(name_width), *map(str.rjust, cells, widths)]).rstrip() for name, *cells in table]


def _record_lines(counts: dict[str, int], mislabels: list[dict[str, Any]]) -> list[str]:
    lines = [
        "",
        f"In their samples, {counts['always_right']} records are always right, {counts['never_right']} never, and "
        f"{counts['mixed']} are mixed. GRPO learns most from the mixed ones.",
    ]
    if mislabels:
        lines.append(
            f"{len(mislabels)} may be mislabelled, as their samples agree with each other and not with the label:"
        )
    for suspect in mislabels[:SHOWN_MISLABELS]:
        label = brief(suspect["answer"], SHOWN_CONSTANT)
        response = brief(suspect["response"], SHOWN_CONSTANT)
        lines.append(f"  {suspect['row']}: {label}, but {suspect['share']:.0%} say {response}")
    return lines
