"""One way to call a reward function, whether it was written for us, verl, TRL or EasyR1."""

import inspect
import math
import re
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

from orarl import plugins
from orarl.envs.settings import REWARD as ENV
from orarl.errors import InputError, brief
from orarl.runtime.refusals import refuse
from orarl.tasks import task_of
from orarl.types import Episode, Messages, Record
from orarl.workers.rewards.classifier import Classifier, is_classifier

Components = dict[str, float]  # always with "overall"

LIST_NAMES = ("reward_inputs", "inputs", "items", "batch", "samples", "rows")  # of EasyR1's one argument
RESPONSE_NAMES = ("response", "completion")
# The arguments through which a function in our own convention can learn what the model did.
OUTCOME_NAMES = (*RESPONSE_NAMES, "episode", "environment", "truncated")
BROKEN = "environment"  # the kind of failure of an episode whose environment hung or died
UNSTARTED = "reset"  # and of one whose environment could not be reset, which is not the model's doing


class Response(NamedTuple):
    """A reply to be scored, with its record."""

    text: str
    ids: Sequence[int]
    record: Record
    episode: Episode | None = None  # where the prompt offers tools; `text` is then its last turn
    truncated: bool = False  # whether the token limit ended it


class Failure(NamedTuple):
    """Why a reward function gave no score."""

    kind: str  # error, timeout, invalid, BROKEN or UNSTARTED
    detail: str
    parsing: bool = False  # whether unexpected text could cause it, so that it may be the reply's fault


def task_reward(response: str, record: Record, episode: Episode | None, truncated: bool) -> Components:
    task = task_of(record)
    if episode is not None:
        return task.score_episode(episode, record)
    return (task.score_cut_off if truncated else task.score)(record.final(response), record)


def env_reward(completions: Sequence[Any], episodes: Sequence[Episode | None]) -> list[float | None]:
    return [episode.reward if episode else None for episode in episodes]


BUILT_IN: dict[str, Callable[..., Any]] = {"task": task_reward, ENV: env_reward}


def _environment(answer: Response) -> Any:
    return answer.episode.environment.restored() if answer.episode and answer.episode.environment else None


class RewardFunction:
    """The signature says which convention a function follows; docs/rewards.md lists them."""

    def __init__(self, reference: str, kwargs: Mapping[str, Any], device: str = "cpu") -> None:
        self.reference, self.kwargs, self.is_model = reference, kwargs, is_classifier(reference)
        self.function: Callable[..., Any]
        if self.is_model:
            self.function = Classifier(reference, device)
        else:
            self.function = BUILT_IN.get(reference) or plugins.load(reference, "reward.function")
        self.name = self.function.__name__ if self.is_model else plugins.short_name(reference)
        parameters = inspect.signature(self.function).parameters.values()
        self.takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self.parameters = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        self.names = [p.name for p in self.parameters]
        self.is_async = any(map(inspect.iscoroutinefunction, (self.function, type(self.function).__call__)))
        self.convention = _convention(self.parameters)
        self.batched = self.convention in ("trl", "verl_batch", "easyr1_batch")
        self.required = [p.name for p in self.parameters if p.default is p.empty and p.name not in kwargs]

    def check(self, record: Record) -> None:
        """Fail early if the function would get no response, or if this record cannot fill one of its arguments."""
        answer, key = Response("", [], record), f"reward.function={self.reference}"
        if self.convention == "orarl":
            if self._lacks_response(record):
                refuse(
                    f"{key} takes ({', '.join(self.names)}), and none of those names the model's response. Arguments "
                    "are filled by name: call that one response, and the label answer."
                )
            if unfilled := [name for name in self.required if name not in self._orarl_arguments(answer)]:
                refuse(self._unfilled(unfilled[0], record))
        given = self._arguments([answer])
        if unfilled := [name for name in self.required if name not in given]:
            raise InputError(self._unfilled(unfilled[0], record))

    def _unfilled(self, name: str, record: Record) -> str:
        return (
            f"reward.function={self.reference} takes {name!r}, which {record.where} does not have. If that is the "
            "label, call it answer. Otherwise add that field, give the argument a default, or set it in reward.kwargs."
        )

    def __call__(self, answers: Sequence[Response]) -> Any:
        """The function's own result, or its coroutine. Only a `batched` function gets more than one answer."""
        given = self._arguments(answers)
        leading = [given.pop(p.name, p.default) for p in self.parameters if p.kind is p.POSITIONAL_ONLY]
        return self.function(*leading, **given)

    def _arguments(self, answers: Sequence[Response]) -> dict[str, Any]:
        """Bind the function's parameters by name to what its convention offers."""
        if self.convention == "orarl":
            offered = self._orarl_arguments(answers[0])
            self._fill_by_position(offered, answers[0])
        elif self.convention == "trl":
            offered = _trl_arguments(answers)
            episode = answers[0].episode
            if "environments" in self.names or (self.takes_all and episode and episode.environment):
                offered["environments"] = list(map(_environment, answers))
        elif self.convention == "verl":
            offered = _verl_arguments(answers[0])
        elif self.convention == "verl_batch":
            each = list(map(_verl_arguments, answers))
            offered = {f"{name}s": [arguments[name] for arguments in each] for name in each[0]}
        else:
            items = [_easyr1_item(answer) for answer in answers]
            offered = {self.names[0]: items if self.batched else items[0]}
        offered.update(self.kwargs)
        return offered if self.takes_all else {name: offered[name] for name in self.names if name in offered}

    def _orarl_arguments(self, answer: Response) -> dict[str, Any]:
        record = answer.record
        offered = {**record.fields, **_record_arguments(record), "response": answer.text}
        if name := self._response_name(record):
            offered[name] = answer.text
        if "label" in self.required:
            offered.setdefault("label", record.answer)
        if answer.episode or "episode" not in offered:
            offered["episode"] = answer.episode
        if "environment" in self.names:
            offered["environment"] = _environment(answer) or offered.get("environment")
        if "truncated" in self.names:
            offered["truncated"] = answer.truncated
        return offered

    def _fill_by_position(self, offered: dict[str, Any], answer: Response) -> None:
        """Give the first two parameters the response and the label, where their names say nothing.

        `check` refuses such a function, except for a run that an earlier release began with it.
        """
        unfilled = [name for name in self.required if name not in offered]
        if self.names and (self._lacks_response(answer.record) or self.names[0] in unfilled):
            offered[self.names[0]] = answer.text
        if len(self.names) > 1 and self.names[1] in unfilled:
            offered[self.names[1]] = answer.record.answer

    def _lacks_response(self, record: Record) -> bool:
        if self.takes_all and not self.names:
            return False
        return not self._response_name(record) and not any(name in self.names for name in OUTCOME_NAMES)

    def _response_name(self, record: Record) -> str | None:
        """Name the parameter that gets the response.

        The first may have any name that means nothing else, if no other required one could be meant for the response.
        """
        for name in RESPONSE_NAMES:
            if name in self.names:
                return name
        if not self.required:
            return None
        first, *others = self.required
        ours = (*_record_arguments(record), *OUTCOME_NAMES, "label")
        if first in ours or first in record.fields or any(name not in ours for name in others):
            return None
        return first

    def read(self, result: Any, count: int) -> list[Components | Failure]:
        """One outcome per answer, from what the function returned. One that does not apply has no components."""
        results = _plain(result) if self.batched else [result]
        if not isinstance(results, list | tuple) or len(results) != count:
            return [Failure("invalid", f"returned {brief(result)} for {count} responses")] * count
        return [{} if self.convention == "trl" and _does_not_apply(item) else _components(item) for item in results]


def _convention(parameters: Sequence[inspect.Parameter]) -> str:
    """Tell from the names of a function's parameters which framework it was written for."""
    names = [parameter.name for parameter in parameters]
    if "completions" in names:
        return "trl"
    if "solution_strs" in names:
        return "verl_batch"
    if "solution_str" in names:
        return "verl"
    if not names or any(name in names for name in RESPONSE_NAMES):
        return "orarl"
    if names[0] in LIST_NAMES or "list[dict" in str(parameters[0].annotation).lower():
        return "easyr1_batch"
    return "easyr1" if names[0] == "reward_input" else "orarl"


def _record_arguments(record: Record) -> dict[str, Any]:
    return {"prompt": record.problem, "record": record, "answer": record.answer, "ground_truth": record.answer}


def _verl_arguments(answer: Response) -> dict[str, Any]:
    return {
        "data_source": answer.record.fields.get("data_source", answer.record.source),
        "solution_str": answer.text,
        "ground_truth": answer.record.answer,
        "extra_info": answer.record.fields.get("extra_info") or {},
    }


def _trl_arguments(answers: Sequence[Response]) -> dict[str, Any]:
    records = [answer.record for answer in answers]
    columns = {key: [r.fields.get(key) for r in records] for key in {key for r in records for key in r.fields}}
    return {
        "answer": [record.answer for record in records],
        "ground_truth": [record.answer for record in records],
        **{key: values for key, values in columns.items() if key != "prompt"},
        "prompts": list(map(_trl_prompt, answers)),
        "completions": list(map(_trl_completion, answers)),
        "completion_ids": [list(answer.ids) for answer in answers],
        **({"episodes": [a.episode for a in answers]} if "episodes" not in columns or answers[0].episode else {}),
    }


def _trl_prompt(answer: Response) -> str | Messages:
    problem = answer.record.problem
    return [{"role": "user", "content": problem}] if answer.episode and isinstance(problem, str) else problem


def _trl_completion(answer: Response) -> str | Messages:
    """Give a response as TRL does: in the prompt's form, and an episode as all its turns and their results."""
    if answer.episode is None:
        is_text = isinstance(answer.record.problem, str)
        return answer.text if is_text else [{"role": "assistant", "content": answer.text}]
    messages: Messages = []
    for turn in answer.episode.turns:
        calls = [call for call in (turn, *turn.more) if call.result is not None]
        functions = [{"name": call.tool, "arguments": call.arguments} for call in calls if call.tool]
        if functions:
            tag = re.search(r"<\|?tool_call", turn.text)  # in a form without a tag, the whole turn is the call
            tool_calls = [{"type": "function", "function": function} for function in functions]
            content = turn.text[: tag.start()].strip() if tag else ""
            messages.append({"role": "assistant", "content": content, "tool_calls": tool_calls})
        else:
            messages.append({"role": "assistant", "content": turn.text})
        messages += [{"role": "tool", "name": call.tool, "content": call.result} for call in calls]
    return messages


def _does_not_apply(result: Any) -> bool:
    value = _plain(result)
    return value is None or (isinstance(value, float) and math.isnan(value))


def _easyr1_item(answer: Response) -> dict[str, Any]:
    given = {"response": answer.text, "response_length": len(answer.ids), "ground_truth": answer.record.answer}
    return {**answer.record.fields, **given}


def _plain(value: Any) -> Any:
    """NumPy and torch values as Python ones."""
    return value.tolist() if hasattr(value, "tolist") else value


def _components(result: Any) -> Components | Failure:
    items = dict(result) if isinstance(result, Mapping) else {"overall": result}
    items.setdefault("overall", items.get("score"))
    numbers = {str(name): float(plain) for name, value in items.items() if isinstance(plain := _plain(value), Real)}
    finite = {name: value for name, value in numbers.items() if math.isfinite(value) and abs(value) < 1e30}
    if "overall" not in finite:
        return Failure("invalid", f"returned {brief(result)}, not a finite number", parsing=True)
    return finite
