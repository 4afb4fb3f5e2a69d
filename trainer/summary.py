"""What a command prints when it ends."""

import json
from typing import Any

from orarl.errors import brief, printable
from orarl.trainer.run_folder import RunFolder


def run_summary(run: RunFolder) -> str:
    validated, lines = [row for row in run.history() if "val/score" in row], [""]
    if validated:
        first, last = validated[0], validated[-1]
        before = f"{first['val/score']:.3f} before training, " if first["step"] == 0 else ""
        lines.append(f"val/score: {before}{last['val/score']:.3f} after step {last['step']}")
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
    lines = [f"{'':{width}}    rows   score  parsed"]
    for name, part in (parts | {"all": result}).items():
        extras = part["benchmark"] | {key: value for key, value in part.items() if key.startswith(("pass@", "mean@"))}
        shown = "".join(f"  {key} {value:.1%}" for key, value in extras.items())
        lines.append(f"{name:{width}}  {part['rows']:6}  {part['score']:6.1%}  {part['parsed']:6.1%}{shown}")
    return printable("\n".join(lines))
