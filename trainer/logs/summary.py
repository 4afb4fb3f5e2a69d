"""What a command prints when it ends."""

from typing import Any

from orarl.errors import brief, printable
from orarl.trainer.logs.verdict import WORDS, verdict_of
from orarl.trainer.run.folder import RunFolder


def run_summary(run: RunFolder) -> str:
    validated, lines = [row for row in run.history() if "val/failures" in row], [""]
    if validated and "val/score" not in validated[-1]:
        last = validated[-1]
        lines += [f"val/score: none after step {last['step']}, as the reward failed on {last['val/failures']} answers."]
        lines += ["Mend it, and run the same command to validate again.", ""]
    elif validated:
        first, last = validated[0], validated[-1]
        compares = last is not first and first in run.scores() and first["step"] == 0
        before = f"{first['val/score']:.3f} before training, " if compares else ""
        lines.append(f"val/score: {before}{last['val/score']:.3f} after step {last['step']}")
        if verdict := verdict_of(run):
            lines.append(
                f"{WORDS[verdict.gain.verdict]}: {verdict.gain:+.3f}, as a 95% interval over the validation records."
            )
        if cut := last.get("val/truncated_share"):
            lines.append(f"The token limit cut off {cut:.0%} of the answers.")
        earlier = run.answers(0)
        for number, row in enumerate(run.answers(last["step"])[:2]):  # repr keeps a reply's control codes inert
            prompt = row["prompt"] + row.get("episode", {}).get("opening", "")
            lines += ["", f"  prompt: {prompt if len(prompt) < 300 else '...' + prompt[-300:]!r}"]
            lines += [f"  label:  {brief(row['answer'], 200)}"] * (row["answer"] is not None)
            if number < len(earlier) and earlier[number]["prompt"] == row["prompt"]:
                lines.append(f"  before: {brief(earlier[number]['response'], 200)}")
            lines.append(f"  after:  {brief(row['response'], 200)} (reward {row['reward']['overall']:.2f})")
        lines.append("")
    return "\n".join([*lines, f"Model: {run.path / 'model'}"])


def evaluation_summary(result: dict[str, Any]) -> str:
    kinds = "tasks", "sources", *["files"] * (len(result["files"]) > 1)
    parts = {f"{kind[:-1]} {name}": part for kind in kinds for name, part in result[kind].items()}
    width = max(map(len, parts))
    lines = [f"{'':{width}}    rows   score   ± 95%  parsed  cut off"]
    for name, part in (parts | {"all": result}).items():
        extras = part["benchmark"] | {key: value for key, value in part.items() if "@" in key}
        shown = "".join(f"  {key} {value:.1%}" for key, value in extras.items())
        margin = f"{part['score_margin']:6.3f}" if "score_margin" in part else ""
        shares = f"{margin:6}  {part['parsed']:6.1%}  {part['truncated_share']:7.1%}"
        lines.append(f"{name:{width}}  {part['rows']:6}  {part['score']:6.3f}  {shares}{shown}")  # a score is no share
    return printable("\n".join(lines))
