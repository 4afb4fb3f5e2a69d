"""Write each record's label as a response. With tools, the teacher's calls are replayed as a policy's would be run."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import jinja2
import numpy as np

from orarl.data.teacher import teacher_calls
from orarl.errors import InputError, brief
from orarl.models.dialogue import calling
from orarl.models.text import unescaped
from orarl.models.turns import with_thought
from orarl.prompts.builder import PromptBuilder
from orarl.prompts.format_prompt import compile_template
from orarl.prompts.label_turns import ReplyWriter
from orarl.prompts.messages import thought_of
from orarl.runtime.redaction import redact_message
from orarl.tasks import task_of
from orarl.types import THINK, Call, Episode, Example, Oracle, Record, message_text
from orarl.workers.rollout.episodes import Episodes


class Problem(NamedTuple):
    """Why a record is dropped, or has no oracle."""

    reason: str  # records are counted by it
    detail: str


UNLABELLED, UNWRITTEN = "no label to write an oracle from", "oracle cannot be built"
STALE = "the demonstration no longer succeeds"


class OracleWriter:
    """Gives each example its oracle, from its `oracle` field, the template or its task; or says why it has none."""

    def __init__(self, prompts: PromptBuilder, episodes: Episodes, template: str | None) -> None:
        self.prompts, self.episodes, self.files = prompts, episodes, prompts.files
        self.replies = ReplyWriter(prompts)
        try:
            self.template = None if template is None else compile_template(template, keep_trailing_newline=True)
        except jinja2.TemplateError as error:
            raise InputError(f"data.oracle_template={brief(template)} is not Jinja text: {error}") from error

    def is_users_own(self, record: Record) -> bool:
        """Whether the user, and not a task, chose the oracle's text."""
        return self.template is not None or record.fields.get("oracle") is not None

    def __call__(self, examples: Sequence[Example]) -> list[Oracle | Problem]:
        results: dict[int, Oracle | Problem] = {}
        texts, labels = {}, {}
        for number, example in enumerate(examples):
            try:
                labels[number] = final = "" if example.record.ending.demonstration else self.final_turn(example.record)
            except ValueError as error:
                results[number] = Problem(UNLABELLED, str(error))
                continue
            try:
                texts[number] = self._turns(example, final)
                labels[number] = final or "".join(texts[number])
            except InputError:
                raise
            except ValueError as error:
                results[number] = Problem(UNWRITTEN, str(error))

        files, scripts, turn_limit = self.files, {}, self.episodes.settings.max_turn_tokens or sys.maxsize
        users: dict[str, Record] = {}  # labels repeat, so each distinct turn is encoded once
        for number, turns in texts.items():
            for text in turns:
                users.setdefault(text, examples[number].record)
        rows = self.prompts.encode_replies(list(users), list(users.values()))
        encoded = dict(zip(users, map(self._ended, rows), strict=True))
        plain: dict[tuple[str, str], Oracle] = {}
        for number, turns in texts.items():
            script = [encoded[text] for text in turns]
            if files.vision and np.isin(np.concatenate(script), files.banned_ids).any():
                results[number] = Problem(UNWRITTEN, f"{brief(turns[-1])} holds one of the model's media tokens")
            elif not examples[number].prompt.is_multi_turn:  # the reward is shown what the model would have written
                key = turns[0], labels[number]
                if key not in plain:
                    (text,) = files.decode([script[0].tolist()])
                    plain[key] = Oracle(text, script[0], written=unescaped(labels[number]))
                results[number] = plain[key]
            elif (longest := max(map(len, script))) > turn_limit:
                results[number] = Problem(f"a turn is over tools.max_turn_tokens={turn_limit}", f"{longest} tokens")
            else:
                scripts[number] = [ids.tolist() for ids in script]

        prompts = [examples[number].prompt for number in scripts]
        for number, done in zip(scripts, self.episodes.replay(prompts, [*scripts.values()], sys.maxsize), strict=True):
            episode = done.episode
            assert episode is not None
            ids, mask = np.array(done.ids, dtype=np.int32), np.array(done.mask, dtype=np.int8)
            oracle = Oracle(episode.turns[-1].text, ids, mask, episode, unescaped(labels[number]), media=done.media)
            results[number] = _replay_problem(examples[number].record, episode) or oracle
        return [results[number] for number in range(len(examples))]

    def _ended(self, ids: np.ndarray) -> np.ndarray:
        """A turn that calls a tool may have an end token of its own."""
        return ids if len(ids) and ids[-1] in self.files.eos_ids else np.append(ids, np.int32(self.files.end_of_turn))

    def label(self, record: Record) -> str | None:
        """`final_turn`, if the record gives one."""
        try:
            return self.final_turn(record)
        except ValueError:
            return None

    def final_turn(self, record: Record) -> str:
        """Escaped for encoding. Raises `ValueError` if the record gives none."""
        escape, final = self.files.codec.escape, record.fields.get("oracle")
        if final is None and self.template is not None:
            fields = {name: value for name, value in record.fields.items() if value is not None}
            fields |= {"content": record.text} | ({} if record.answer is None else {"answer": record.answer})
            try:
                final = self.template.render(escape(fields))
            except Exception as error:  # Jinja's own, and those of the operations that a template applies to a field
                raise ValueError(f"data.oracle_template fails on it: {error}") from error
        else:
            final = escape(task_of(record).oracle(record) if final is None else final)
        if not isinstance(final, str) or not final.strip():
            raise ValueError(f"the oracle is {brief(final)}, not text")
        return final

    def _turns(self, example: Example, final: str) -> list[str]:
        record, max_turns, escape = example.record, self.episodes.settings.max_turns, self.files.codec.escape
        if recorded := [turn for turn in record.ending.demonstration if turn["role"] == "assistant"]:
            if len(recorded) > max_turns:
                raise ValueError(f"its demonstration has {len(recorded)} turns, more than tools.max_turns={max_turns}")
            return [self.replies.acted(example, turn) for turn in escape(recorded)]
        calls, dialogue = teacher_calls(record) or [], self.prompts.dialogue
        if calls and not example.prompt.is_multi_turn:
            raise InputError(f"{record.where} has tool_calls, but no tools are offered. Name them in tools.functions.")
        if len(calls) >= max_turns:
            raise ValueError(f"its {len(calls)} calls and its answer need more than tools.max_turns={max_turns}")
        if example.prompt.is_multi_turn and dialogue.calls.read(final, {}):
            raise ValueError("its final turn holds a call; list calls under tool_calls")
        turns = [self.replies.acted(example, escape(self._teachers_turn(record, call))) for call in calls]
        closing = {} if self.is_users_own(record) else self.files.codec.escape(record.ending.reply or {})
        if not closing.get("tool_calls"):
            return [*turns, self.replies.turn(example, final, thought_of(closing))]
        if example.prompt.is_multi_turn:
            raise ValueError("its closing turn is a call; list calls under tool_calls, and end with the answer")
        return [self.replies.call(closing)]

    def _teachers_turn(self, record: Record, call: Call) -> dict[str, Any]:
        """With a short thought, where the model is asked for one."""
        thought = f"Call {call.name}."
        if self.prompts.turns.around_thought:
            return with_thought(calling([call]), thought)
        return calling(
            [call], thought.join(THINK) * (not self.prompts.dialogue.template_calls or THINK[0] in record.asked)
        )


def _replay_problem(record: Record, episode: Episode) -> Problem | None:
    """A demonstration may have as many failed calls as it recorded errors."""
    reason = STALE if (recorded := record.ending.demonstration) else UNWRITTEN
    errors = sum(turn["role"] == "tool" and "error" in message_text(turn).lower() for turn in recorded)
    if len(failed := [call for call in episode.calls if call.failed]) > errors:
        return Problem(
            reason, f"the teacher's call of {failed[0].tool} gave {brief(redact_message(str(failed[0].result)))}"
        )
    return Problem(reason, episode.failure) if episode.failure else None
