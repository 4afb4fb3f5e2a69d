"""Give an exported model a record exactly as its validation did."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from orarl.config.schema import Config
from orarl.errors import InputError
from orarl.trainer.run import exported

__all__ = ["model_inputs"]


def model_inputs(model: str | Path, row: dict[str, Any], source: str | None = None) -> dict[str, Any]:
    """The arguments of transformers' `generate` for one record of data, with a run's `model/` folder.

    The record needs no answer. Its media paths start at the working directory. `source` names the run's source
    that it is prompted as, where those differ.
    """
    import torch

    from orarl.data.media.frames import decode
    from orarl.prompts.records.reading import read_row
    from orarl.tasks import CUSTOM, task_of

    config, builder, limits = _opened(str(model), source)
    record, files = read_row(config.data, row, config.data.source_settings("val")[0]), builder.files
    (prompt,) = builder.build([record], config.media)
    ids = torch.tensor(prompt.ids, dtype=torch.long)[None]
    inputs: dict[str, Any] = {}
    if prompt.media:
        inputs = files.vision.process(builder.render(record), prompt.media, list(map(decode, prompt.media)))
        if "mm_token_type_ids" in inputs:
            inputs["mm_token_type_ids"] = torch.tensor(files.vision.processor.create_mm_token_type_ids(ids.tolist()))
        if (positions := files.vision.positions(files.config, prompt)) is not None:
            inputs["position_ids"] = positions[:, None]
    if config.rollout.stop:
        inputs["stopping_criteria"] = _stop_at(config.rollout.stop, files.tokenizer, prompt.length)
    untrained = max(limits.values()) if record.task == CUSTOM else task_of(record).max_new_tokens
    return inputs | {
        "input_ids": ids,
        "attention_mask": torch.ones_like(ids),
        "max_new_tokens": record.source_settings.max_new_tokens or limits.get(record.task, untrained),
        "suppress_tokens": list(files.banned_ids) or None,
        "eos_token_id": [*files.eos_ids],
        "do_sample": False,
        "repetition_penalty": 1.0,
    }


def _stop_at(strings: list[str], tokenizer: Any, start: int) -> Any:
    """transformers' own `stop_strings` also matches across the prompt's end."""
    import torch
    from transformers import StoppingCriteriaList

    def ended(ids: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
        replies = tokenizer.batch_decode(ids[:, start:])
        return torch.tensor([any(text in reply for text in strings) for reply in replies], device=ids.device)

    return StoppingCriteriaList([ended])


@cache
def _opened(folder: str, source: str | None) -> tuple[Config, Any, Mapping[str, int]]:
    from orarl.models.files import ModelFiles
    from orarl.prompts.builder import PromptBuilder
    from orarl.trainer.run.protocol import Protocol

    if not (protocol := Protocol.read(Path(folder))):
        raise InputError(f"{folder} has no orarl.json. Name the model/ folder of a run.")
    entry = {"path": "the row", "name": source} if source else "the row"
    asked = Config().with_settings({"model.path": folder, "data.val_files": [entry]})
    config = exported.adopted(asked, protocol, without=("reward.", "tools.", "env."))
    builder = PromptBuilder(ModelFiles(folder, config.model), config.data, described=protocol.tool_schemas)
    return config, builder, protocol.token_limits
