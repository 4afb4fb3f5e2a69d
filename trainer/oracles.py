"""Write each row's label as a response. With tools, the teacher's calls are replayed as a policy's would be run."""

import sys
from collections.abc import Sequence

import numpy as np

from orarl.data.prompts import PromptBuilder
from orarl.data.types import Example, Oracle
from orarl.errors import InputError, brief
from orarl.tasks import get_task
from orarl.tools.calls import first_call, teacher_calls
from orarl.workers.rollout.episodes import Episodes


def build_oracles(examples: Sequence[Example], prompts: PromptBuilder, episodes: Episodes) -> list[Oracle | str]:
    """For each example its oracle, or why it has none."""
    results: dict[int, Oracle | str] = {}
    texts = {}
    for number, example in enumerate(examples):
        try:
            texts[number] = _turns(example, episodes.config.max_turns)
        except InputError:
            raise
        except ValueError as error:
            results[number] = str(error)

    files, scripts = prompts.files, {}
    records = [examples[number].record for number, turns in texts.items() for _ in turns]
    encoded = iter(prompts.encode([text for turns in texts.values() for text in turns], records))
    for number, turns in texts.items():
        script = [np.append(next(encoded), np.int32(files.end_of_turn)) for _ in turns]
        if files.family and np.isin(np.concatenate(script), files.banned_ids).any():
            results[number] = f"{brief(turns[-1])} holds one of the model's media tokens"
        elif examples[number].prompt.tools:
            scripts[number] = [ids.tolist() for ids in script]
        else:
            results[number] = Oracle(turns[-1], script[-1])

    played = episodes.replay([examples[number].prompt for number in scripts], list(scripts.values()), sys.maxsize)
    for number, done in zip(scripts, played, strict=True):
        assert done.episode is not None
        ids, mask = np.array(done.ids, dtype=np.int32), np.array(done.mask, dtype=np.int8)
        results[number] = Oracle(texts[number][-1], ids, mask, done.episode)
        if failed := [call for call in done.episode.calls if call.failed]:
            results[number] = f"the teacher's call of {failed[0].tool} gave {brief(failed[0].result)}"
    return [results[number] for number in range(len(examples))]


def _turns(example: Example, max_turns: int) -> list[str]:
    record = example.record
    final = record.fields.get("oracle")
    final = get_task(record.task).oracle(record) if final is None else final
    if not isinstance(final, str) or not final.strip():
        raise ValueError(f"the oracle field is {brief(final)}, not text")
    calls = teacher_calls(record) or []
    if calls and not example.prompt.tools:
        raise InputError(f"{record.where} has tool_calls, but no tools are offered. Name them in tools.functions.")
    if len(calls) >= max_turns:
        raise ValueError(f"its {len(calls)} calls and its answer need more than tools.max_turns={max_turns}")
    if example.prompt.tools and first_call(final) is not None:
        raise ValueError("its final turn holds a call; list calls under tool_calls")
    return [f"<think>Call {call.name}.</think>{call.written()}" for call in calls] + [final]
