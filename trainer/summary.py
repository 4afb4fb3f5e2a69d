"""What a command prints when it ends."""

import json
from typing import Any

from orarl.errors import brief, printable
from orarl.trainer.checkpoints import REWARD, VALIDATION
from orarl.trainer.run_folder import RunFolder


def run_summary(run: RunFolder) -> str:
    validated, lines = [row for row in run.history() if "val/failures" in row], [""]
    if validated and "val/score" not in validated[-1]:
        last = validated[-1]
        lines += [f"val/score: none after step {last['step']}, as the reward failed on {last['val/failures']} answers."]
        lines += ["Mend it, and run the same command to validate again.", ""]
    elif validated:
        first, last = validated[0], validated[-1]
        changed = any(entry["change"].startswith((VALIDATION, REWARD)) for entry in run.changes())
        compares = first["step"] == 0 and "val/score" in first and not changed
        before = f"{first['val/score']:.3f} before training, " if compares else ""
        lines.append(f"val/score: {before}{last['val/score']:.3f} after step {last['step']}")
        if cut := last.get("val/truncated_share"):
            lines.append(f"The token limit cut off {cut:.0%} of the answers.")
        earlier = _first_rows(run, 0)
        for number, row in enumerate(_first_rows(run, last["step"])):  # repr keeps a reply's control codes inert
            prompt = row["prompt"] if len(row["prompt"]) < 300 else "..." + row["prompt"][-300:]
            lines += ["", f"  prompt: {prompt!r}", f"  label:  {brief(row['answer'], 200)}"]
            if number < len(earlier) and earlier[number]["prompt"] == row["prompt"]:
                lines.append(f"  before: {brief(earlier[number]['response'], 200)}")
            lines.append(f"  after:  {brief(row['response'], 200)} (reward {row['reward']['overall']:.2f})")
        lines.append("")
    return "\n".join([*lines, f"Model: {run.path / 'model'}"])


def _first_rows(run: RunFolder, step: int) -> list[dict[str, Any]]:
    path = run.samples("val", step)
    return [json.loads(line) for line in path.read_bytes().splitlines()[:2]] if path.exists() else []


def evaluation_summary(result: dict[str, Any]) -> str:
    parts = {f"{kind[:-1]} {name}": part for kind in ("tasks", "sources") for name, part in result[kind].items()}
    width = max(map(len, parts))
    lines = [f"{'':{width}}    rows   score  parsed  cut off"]
    for name, part in (parts | {"all": result}).items():
        extras = part["benchmark"] | {key: value for key, value in part.items() if "@" in key}
        shown = "".join(f"  {key} {value:.1%}" for key, value in extras.items())
        shares = f"{part['parsed']:6.1%}  {part['truncated_share']:7.1%}"
        lines.append(f"{name:{width}}  {part['rows']:6}  {part['score']:6.3f}  {shares}{shown}")  # a score is no share
    return printable("\n".join(lines))
