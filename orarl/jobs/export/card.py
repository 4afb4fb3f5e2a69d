"""A model card: the base model, the method, the data and the scores. It names files, and never their folders."""

import hashlib
import re
from pathlib import Path, PurePath
from typing import Any

from huggingface_hub import ModelCardData

from orarl.data import generated
from orarl.data.readers.hub import HUB, dataset_name
from orarl.jobs.export.checkpoint import Checkpoint
from orarl.runtime.redaction import redact

STAMP = "<!-- The next upload by orarl replaces this card, unless it has been edited. "


def model_card(checkpoint: Checkpoint, adapter: bool) -> str:
    config, (run, step) = checkpoint.config, checkpoint.point
    base = run.marker().get("base") or config.model.path
    on_hub = not Path(base).is_absolute()
    sets = [dataset_name(name).removeprefix(HUB) for name in config.data.paths("train") if name.startswith(HUB)]
    header = ModelCardData(
        base_model=base if on_hub else None,
        datasets=[name for name in sets if not Path(name).is_absolute()] or None,
        library_name="peft" if adapter else "transformers",
        tags=["orarl"],
    )
    lora = f", with LoRA of rank {config.model.lora_rank}" * bool(config.model.lora_rank)
    facts = {
        "Base model": _name(base),
        "Method": _name(config.algorithm.name) + lora,
        "Steps": f"{step}, of {config.data.prompts_per_step} prompts each",
        "Training data": ", ".join(map(_name, config.data.paths("train") or [generated.DEFAULT])),
        "Validation data": ", ".join(
            map(_name, config.data.paths("val") or [generated.DEFAULT] * (not config.data.train_files))
        ),
        "Branched from": (parent := run.marker().get("parent")) and f"{_name(parent['run'])}, at step {parent['step']}",
    }
    lines = ["---", header.to_yaml(), "---", "", f"# {_name(base)}, trained with orarl", "", "| | |", "|---|---|"]
    lines += [f"| {name} | {value} |" for name, value in facts.items() if value]
    lines += ["", "## Scores", "", *_scores(checkpoint), "", "The base model's licence applies to this one too."]
    text = redact("\n".join(lines)) + "\n\n"
    return text + _stamp(text)


def is_unedited(card: str) -> bool:
    """Tell whether a card is exactly as `model_card` wrote it, so that replacing it loses nobody's words."""
    text, found, rest = card.rpartition(STAMP)
    return found + rest == _stamp(text)


def _stamp(text: str) -> str:
    return f"{STAMP}{hashlib.sha256(text.encode()).hexdigest()[:16]} -->\n"


def _scores(checkpoint: Checkpoint) -> list[str]:
    run, step = checkpoint.point
    if "val/score" not in (own := checkpoint.state["metrics"]):
        return [f"Step {step} was not validated."]
    rows = [("Before training", row) for row in run.scores(step) if row["step"] == 0] + [("This model", own)]
    return [
        f"The mean reward of greedy answers to {own['val/rows']} validation records, with its 95% interval.",
        "",
        "| Model | Score |",
        "|---|---|",
        *(f"| {name} | {_score(row)} |" for name, row in rows),
    ]


def _score(row: dict[str, Any]) -> str:
    return f"{row['val/score']:.3f}" + (f" ± {row['val/score_margin']:.3f}" if "val/score_margin" in row else "")


def _name(name: str) -> str:
    """As Markdown's code, which shows any text as it is."""
    path = PurePath(name.removeprefix(HUB))
    short = "/".join(path.parts[-2:]) if path.name == "model" else path.name
    return "`" + re.sub(r"[`|\s]+", " ", short if path.is_absolute() else name) + "`"
