"""Write a model card: the base model, the method, the data and the scores. It names files, but not their folders."""

import re
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import Any

from huggingface_hub import ModelCardData

from orarl.config.schema import Config
from orarl.data import generated
from orarl.data.readers.hub import HUB, dataset_name
from orarl.jobs.export.checkpoint import Checkpoint
from orarl.redaction import redact
from orarl.runtime.digests import text_digest

CARD_FILE = "README.md"
# A card ends with this comment and a digest of its text. Uploaded cards have it, so it must not change.
STAMP_START = "<!-- The next upload by orarl replaces this card, unless it has been edited. "


def model_card(checkpoint: Checkpoint, adapter: bool) -> str:
    """Return the card of the checkpoint's model, or of its LoRA adapter."""
    base_model = checkpoint.ref.run.metadata.base or checkpoint.config.model.path
    lines = [
        "---",
        _front_matter(checkpoint.config, base_model, adapter),
        "---",
        "",
        f"# {_display_name(base_model)}, trained with orarl",
        "",
        *_facts_table(checkpoint, base_model),
        "",
        "## Scores",
        "",
        *_scores_table(checkpoint),
        "",
        "The base model's licence applies to this one too.",
    ]
    text = redact("\n".join(lines)) + "\n\n"
    return text + _stamp(text)


def is_unedited(card: str) -> bool:
    """Tell whether a card is exactly as `model_card` wrote it, so that replacing it loses nobody's words."""
    text, _, _ = card.rpartition(STAMP_START)
    return card == text + _stamp(text)


def _stamp(text: str) -> str:
    return f"{STAMP_START}{text_digest(text)} -->\n"


def _front_matter(config: Config, base_model: str, adapter: bool) -> str:
    """Return the YAML from which the hub links the base model and the datasets. Local ones are left out."""
    datasets = [dataset_name(path).removeprefix(HUB) for path in config.data.paths("train") if path.startswith(HUB)]
    hub_datasets = [name for name in datasets if not Path(name).is_absolute()]
    data = ModelCardData(
        base_model=None if Path(base_model).is_absolute() else base_model,
        datasets=hub_datasets or None,
        library_name="peft" if adapter else "transformers",
        tags=["orarl"],
    )
    return data.to_yaml()


def _facts_table(checkpoint: Checkpoint, base_model: str) -> list[str]:
    config = checkpoint.config
    method = _display_name(config.algorithm.name)
    if config.model.lora_rank:
        method += f", with LoRA of rank {config.model.lora_rank}"

    train_files = config.data.paths("train")
    val_files = config.data.paths("val")
    if not train_files:  # The run used the generated data.
        train_files = [generated.DEFAULT]
        val_files = val_files or [generated.DEFAULT]

    facts = {
        "Base model": _display_name(base_model),
        "Method": method,
        "Steps": f"{checkpoint.ref.step}, of {config.data.prompts_per_step} prompts each",
        "Training data": _display_names(train_files),
    }
    if val_files:
        facts["Validation data"] = _display_names(val_files)
    parent = checkpoint.ref.run.metadata.parent
    if parent:
        facts["Branched from"] = f"{_display_name(parent.run)}, at step {parent.step}"
    return ["| | |", "|---|---|", *(f"| {name} | {value} |" for name, value in facts.items())]


def _scores_table(checkpoint: Checkpoint) -> list[str]:
    run, step = checkpoint.ref
    metrics = checkpoint.state.metrics
    if "val/score" not in metrics:
        return [f"Step {step} was not validated."]
    lines = [
        f"The mean reward of greedy responses to {metrics['val/rows']} validation records, with its 95% interval.",
        "",
        "| Model | Score |",
        "|---|---|",
    ]
    for earlier in run.scores(step):
        if earlier["step"] == 0:
            lines.append(f"| Before training | {_format_score(earlier)} |")
    lines.append(f"| This model | {_format_score(metrics)} |")
    return lines


def _format_score(metrics: dict[str, Any]) -> str:
    text = f"{metrics['val/score']:.3f}"
    if "val/score_margin" in metrics:
        text += f" ± {metrics['val/score_margin']:.3f}"
    return text


def _display_names(names: Sequence[str]) -> str:
    return ", ".join(_display_name(name) for name in names)


def _display_name(name: str) -> str:
    """Return a name as Markdown code, which shows any text as it is. A local path loses its folders."""
    path = PurePath(name.removeprefix(HUB))
    if path.is_absolute():
        # Every run's export is called "model", so the run's name stays before it.
        name = "/".join(path.parts[-2:]) if path.name == "model" else path.name
    return "`" + re.sub(r"[`|\s]+", " ", name) + "`"
