"""Write each record's label as a response. With tools, the teacher's calls are replayed as a policy's would be run."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import jinja2
import numpy as np

from orarl.data.teacher import teacher_calls
from orarl.errors import InputError, brief
from orarl.models.template import tool_call_message
from orarl.models.text import unescaped
from orarl.models.turns import with_thought
from orarl.prompts.builder import PromptBuilder
from orarl.prompts.format_prompt import compile_template
from orarl.prompts.label_turns import TurnWriter
from orarl.prompts.messages import thought_of
from orarl.redaction import redact_message
from orarl.tasks import task_of
from orarl.trainer.dataset.training_set import NO_LABEL, STALE_DEMONSTRATION, UNBUILDABLE, Problem
from orarl.types import THINK, Call, Episode, Example, Oracle, Record, message_text
from orarl.workers.rollout.episodes import Episodes


def oracle_of(example: Example) -> Oracle:
    """Return the oracle of an example that is known to have one."""
    assert example.oracle is not None
    return example.oracle


class _Draft(NamedTuple):
    """An oracle as escaped text, before it is tokenised."""

    turns: tuple[str, ...]  # the assistant's turns, each as the chat template writes it
    label: str  # the final turn alone, or all turns of a demonstration


class OracleWriter:
    """Writes each example's oracle from its `oracle` field, from `data.oracle_template`, or by its task."""

    def __init__(self, prompts: PromptBuilder, episodes: Episodes, template: str | None) -> None:
        self.prompts = prompts
        self.episodes = episodes
        self.files = prompts.files
        self.turn_writer = TurnWriter(prompts)
        try:
            self.template = None if template is None else compile_template(template, keep_trailing_newline=True)
        except jinja2.TemplateError as error:
            raise InputError(f"data.oracle_template={brief(template)} is not Jinja text: {error}") from error

    def is_user_written(self, record: Record) -> bool:
        """Return whether the user, and not a task, chose the oracle's text."""
        return self.template is not None or record.fields.get("oracle") is not None

    def label(self, record: Record) -> str | None:
        """Return the record's label as a final turn, escaped for encoding, or None if it gives none."""
        try:
            return self._final_turn(record)
        except ValueError:
            return None

    def write(self, examples: Sequence[Example]) -> list[Oracle | Problem]:
        """Return for each example its oracle, or why it has none."""
        results: dict[int, Oracle | Problem] = {}
        drafts: dict[int, _Draft] = {}
        for index, example in enumerate(examples):
            draft = self._draft(example)
            if isinstance(draft, Problem):
                results[index] = draft
            else:
                drafts[index] = draft

        ids_of_turn = self._encode_turns(examples, drafts)
        single_turn_oracles: dict[_Draft, Oracle] = {}  # Equal labels share one oracle, which saves memory.
        scripts: dict[int, list[list[int]]] = {}  # the token ids of each turn, for the episodes to replay
        for index, draft in drafts.items():
            turn_ids = [ids_of_turn[text] for text in draft.turns]
            is_multi_turn = examples[index].prompt.is_multi_turn
            problem = self._check_tokens(draft, turn_ids, is_multi_turn)
            if problem:
                results[index] = problem
            elif is_multi_turn:
                scripts[index] = [ids.tolist() for ids in turn_ids]
            else:
                if draft not in single_turn_oracles:
                    # The text is decoded from the ids, so the reward sees what the model would have written.
                    (text,) = self.files.decode([turn_ids[0].tolist()])
                    single_turn_oracles[draft] = Oracle(text, turn_ids[0], written=unescaped(draft.label))
                results[index] = single_turn_oracles[draft]

        results |= self._replay(examples, drafts, scripts)
        return [results[index] for index in range(len(examples))]

    def _draft(self, example: Example) -> _Draft | Problem:
        final_turn = ""
        if not example.record.ending.demonstration:
            if self.prompts.is_for_agent:
                return Problem(NO_LABEL, "it has no demonstration, which is a log of the agent's calls")
            try:
                final_turn = self._final_turn(example.record)
            except ValueError as error:
                return Problem(NO_LABEL, str(error))
        try:
            turns = self._write_turns(example, final_turn)
        except InputError:
            raise
        except ValueError as error:
            return Problem(UNBUILDABLE, str(error))
        return _Draft(tuple(turns), final_turn or "".join(turns))

    def _final_turn(self, record: Record) -> str:
        """Return the text of the final turn, escaped for encoding. Raise `ValueError` if the record gives none."""
        escape = self.files.codec.escape
        given = record.fields.get("oracle")
        if given is not None:
            text = escape(given)
        elif self.template is not None:
            variables = {name: value for name, value in record.fields.items() if value is not None}
            variables["content"] = record.text
            if record.answer is not None:
                variables["answer"] = record.answer
            try:
                text = self.template.render(escape(variables))
            except Exception as error:  # A template can raise anything, by the operations that it applies to a field.
                raise ValueError(f"data.oracle_template fails on it: {error}") from error
        else:
            text = escape(task_of(record).oracle(record))
        if not isinstance(text, str) or not text.strip():
            raise ValueError(f"the oracle is {brief(text)}, not text")
        return text

    def _write_turns(self, example: Example, final_turn: str) -> list[str]:
        """Return the assistant's turns: those of a demonstration, or one for each call and then the final one."""
        record = example.record
        is_multi_turn = example.prompt.is_multi_turn
        max_turns = self.episodes.settings.max_turns
        escape = self.files.codec.escape

        recorded = [turn for turn in record.ending.demonstration if turn["role"] == "assistant"]
        if len(recorded) > max_turns:
            raise ValueError(f"its demonstration has {len(recorded)} turns, more than tools.max_turns={max_turns}")
        if recorded:
            return [self.turn_writer.write_episode_turn(example, turn) for turn in escape(recorded)]

        calls = teacher_calls(record) or []
        if calls and not is_multi_turn:
            raise InputError(f"{record.where} has tool_calls, but no tools are offered. Name them in tools.functions.")
        if len(calls) >= max_turns:
            raise ValueError(f"its {len(calls)} calls and its answer need more than tools.max_turns={max_turns}")
        if is_multi_turn and self.prompts.dialogue.calls.read(final_turn, {}):
            raise ValueError("its final turn holds a call; list calls under tool_calls")
        turns = [
            self.turn_writer.write_episode_turn(example, escape(self._message_with_call(record, call)))
            for call in calls
        ]

        closing_message = {} if self.is_user_written(record) else escape(record.ending.label_turn or {})
        if not closing_message.get("tool_calls"):
            return [*turns, self.turn_writer.write_turn(example, final_turn, thought_of(closing_message))]
        if is_multi_turn:
            raise ValueError("its closing turn is a call; list calls under tool_calls, and end with the answer")
        # The tools are only described to the model, so the call itself is the label.
        return [self.turn_writer.call(closing_message)]

    def _message_with_call(self, record: Record, call: Call) -> dict[str, Any]:
        """Return the assistant's message that makes a call, with a short thought where the model is asked for one."""
        thought = f"Call {call.name}."
        if self.prompts.turns.around_thought:
            return with_thought(tool_call_message([call]), thought)
        opening, closing = THINK
        if not self.prompts.dialogue.template_calls or opening in record.prompt_text:
            return tool_call_message([call], f"{opening}{thought}{closing}")
        return tool_call_message([call], "")

    def _encode_turns(self, examples: Sequence[Example], drafts: dict[int, _Draft]) -> dict[str, np.ndarray]:
        """Map each distinct turn to its token ids, end token included. Labels repeat, so each is encoded once."""
        record_of_turn: dict[str, Record] = {}  # An error names this record.
        for index, draft in drafts.items():
            for text in draft.turns:
                record_of_turn.setdefault(text, examples[index].record)
        encoded = self.prompts.encode_responses(list(record_of_turn), list(record_of_turn.values()))

        ids_of_turn = {}
        for text, ids in zip(record_of_turn, encoded, strict=True):
            # A turn that calls a tool may have an end token of its own.
            has_end_token = len(ids) > 0 and ids[-1] in self.files.eos_ids
            ids_of_turn[text] = ids if has_end_token else np.append(ids, np.int32(self.files.end_of_turn))
        return ids_of_turn

    def _check_tokens(self, draft: _Draft, turn_ids: list[np.ndarray], is_multi_turn: bool) -> Problem | None:
        """Return why the model could not have sampled these turns, if it could not."""
        if self.files.vision and np.isin(np.concatenate(turn_ids), self.files.banned_ids).any():
            return Problem(UNBUILDABLE, f"{brief(draft.turns[-1])} holds one of the model's media tokens")
        max_turn_tokens = self.episodes.settings.max_turn_tokens
        if is_multi_turn and max_turn_tokens:
            longest = max(len(ids) for ids in turn_ids)
            if longest > max_turn_tokens:
                return Problem(f"a turn is over tools.max_turn_tokens={max_turn_tokens}", f"{longest} tokens")
        return None

    def _replay(
        self, examples: Sequence[Example], drafts: dict[int, _Draft], scripts: dict[int, list[list[int]]]
    ) -> dict[int, Oracle | Problem]:
        """Play the scripted turns against the real tools or environment, whose results become part of the oracle."""
        prompts = [examples[index].prompt for index in scripts]
        completions = self.episodes.replay(prompts, list(scripts.values()), sys.maxsize)
        results: dict[int, Oracle | Problem] = {}
        for index, completion in zip(scripts, completions, strict=True):
            episode = completion.episode
            assert episode is not None
            problem = _replay_problem(examples[index].record, episode)
            if problem:
                results[index] = problem
                continue
            results[index] = Oracle(
                text=episode.turns[-1].text,
                ids=np.array(completion.ids, dtype=np.int32),
                mask=np.array(completion.mask, dtype=np.int8),
                episode=episode,
                written=unescaped(drafts[index].label),
                media=completion.media,
                prompt=completion.prompt,
                further_rows=completion.further_rows,
            )
        return results


def _replay_problem(record: Record, episode: Episode) -> Problem | None:
    """Return what went wrong in a replay. A demonstration may have as many failed calls as it recorded errors."""
    demonstration = record.ending.demonstration
    reason = STALE_DEMONSTRATION if demonstration else UNBUILDABLE
    tool_results = [message_text(turn) for turn in demonstration if turn["role"] == "tool"]
    num_recorded_errors = sum("error" in result.lower() for result in tool_results)
    failed_calls = [call for call in episode.calls if call.failed]
    if len(failed_calls) > num_recorded_errors:
        call = failed_calls[0]
        return Problem(reason, f"the teacher's call of {call.tool} gave {brief(redact_message(str(call.result)))}")
    if episode.failure:
        return Problem(reason, episode.failure)
    return None
