"""Give an exported model a row exactly as its validation did."""

import json
from dataclasses import fields
from functools import cache
from pathlib import Path
from typing import Any

from orarl.config.schema import Config, MediaLimits
from orarl.errors import InputError

__all__ = ["model_inputs"]
SETTINGS, TEMPLATE, FORMAT = "orarl.json", "orarl_prompt.jinja", 1


def adopt_settings(config: Config) -> None:
    """Where `model.path` is an export, its own settings take the place of those that are at their defaults."""
    folder = Path(config.model.path)
    if not (folder / SETTINGS).is_file():
        return
    saved = json.loads((folder / SETTINGS).read_bytes())
    if saved["format"] > FORMAT:
        raise InputError(f"{folder / SETTINGS} has format {saved['format']}, from a later orarl. Upgrade to open it.")
    config.rollout.max_new_tokens = config.rollout.max_new_tokens or saved["max_new_tokens"]
    config.data.chat_template_kwargs = saved["chat_template_kwargs"] | config.data.chat_template_kwargs
    if config.data.format_prompt is None and (folder / TEMPLATE).is_file():
        config.data.format_prompt = str(folder / TEMPLATE)
    for field in fields(MediaLimits) if saved["media"] else ():
        if getattr(config.media, field.name) == field.default:
            setattr(config.media, field.name, saved["media"][field.name])


def model_inputs(model: str | Path, row: dict[str, Any]) -> dict[str, Any]:
    """The arguments of transformers' `generate` for one row of data, with a run's `model/` folder.

    The row needs no answer. Its media paths start at the working directory.
    """
    import torch

    from orarl.data.frames import decode
    from orarl.data.records import make_record

    config, builder = _opened(str(model))
    record = make_record("The row", row, None, True, Path())
    (prompt,) = builder.build([record], config.media_limits(validation=True))
    ids = torch.tensor(prompt.ids, dtype=torch.long)[None]
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if prompt.media:
        family = builder.files.family
        inputs = family.process(builder.render(record), prompt.media, list(map(decode, prompt.media)))
        if (positions := family.positions(builder.files.config, prompt)) is not None:
            inputs["position_ids"] = positions[:, None]
    limits = {"max_new_tokens": config.max_new_tokens, "suppress_tokens": list(builder.files.banned_ids) or None}
    return inputs | limits | {"do_sample": False, "repetition_penalty": 1.0, "eos_token_id": [*builder.files.eos_ids]}


@cache
def _opened(folder: str) -> tuple[Config, Any]:
    from orarl.data.model_files import ModelFiles
    from orarl.data.prompts import PromptBuilder

    if not (Path(folder) / SETTINGS).is_file():
        raise InputError(f"{folder} has no {SETTINGS}. Name the model/ folder of a run.")
    config = Config()
    config.model.path = folder
    adopt_settings(config)
    return config, PromptBuilder(ModelFiles(folder, config.model), config.data)
