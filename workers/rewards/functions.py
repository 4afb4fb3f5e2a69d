"""One way to call a reward function, whether it was written for us, verl, TRL or EasyR1."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

from orarl import components
from orarl.envs.settings import REWARD as ENV
from orarl.errors import InputError, brief
from orarl.tasks import task_of
from orarl.types import Episode, Record
from orarl.workers.rewards.classifier import Classifier, is_classifier

Components = dict[str, float]  # always with "overall"

LIST_NAMES = ("reward_inputs", "inputs", "items", "batch", "samples", "rows")  # of EasyR1's one argument
BROKEN = "environment"  # the kind of failure of an episode whose environment hung or died


class Answer(NamedTuple):
    """A reply to be scored, with its record."""

    text: str
    ids: Sequence[int]
    record: Record
    episode: Episode | None = None  # where the prompt offers tools; `text` is then its last turn
    truncated: bool = False  # whether the token limit ended it


class Failure(NamedTuple):
    """Why a reward function gave no score."""

    kind: str  # error, timeout, invalid or BROKEN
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


def _environment(answer: Answer) -> Any:
    return answer.episode.environment.restored() if answer.episode and answer.episode.environment else None


class RewardFunction:
    """The signature says which convention a function follows; docs/rewards.md lists them."""

    def __init__(self, reference: str, kwargs: Mapping[str, Any], device: str = "cpu") -> None:
        self.reference, self.kwargs, self.is_model = reference, kwargs, is_classifier(reference)
        self.function: Callable[..., Any]
        if self.is_model:
            self.function = Classifier(reference, device)
        else:
            self.function = BUILT_IN.get(reference) or components.load(reference, "reward.function")
        self.name = self.function.__name__ if self.is_model else components.short_name(reference)
        parameters = inspect.signature(self.function).parameters.values()
        self.takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self.parameters = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        self.names = [p.name for p in self.parameters]
        self.is_async = any(map(inspect.iscoroutinefunction, (self.function, type(self.function).__call__)))
        first = self.parameters[0] if self.parameters else None
        takes_list = first is not None and (first.name in LIST_NAMES or "list[dict" in str(first.annotation).lower())
        self.batched = "completions" in self.names or "solution_strs" in self.names or takes_list

    def check(self, record: Record) -> None:
        """Fail early if a row cannot fill the function's arguments."""
        given = self._arguments([Answer("", [], record)])
        for parameter in self.parameters:
            if parameter.default is parameter.empty and parameter.name not in given:
                raise InputError(
                    f"reward.function={self.reference} takes {parameter.name!r}, which {record.where} does not have. "
                    "Add that field, give the argument a default, or set it in reward.kwargs."
                )

    def __call__(self, answers: Sequence[Answer]) -> Any:
        """The function's own result, or its coroutine. Only a `batched` function gets more than one answer."""
        given = self._arguments(answers)
        leading = [given.pop(p.name) for p in self.parameters if p.kind is p.POSITIONAL_ONLY]
        return self.function(*leading, **given)

    def _arguments(self, answers: Sequence[Answer]) -> dict[str, Any]:
        text, _, record, episode, truncated = answers[0]
        if "completions" in self.names:
            offered = _trl_arguments(answers)
            if "environments" in self.names or (self.takes_all and episode and episode.environment):
                offered["environments"] = list(map(_environment, answers))
        elif "solution_strs" in self.names:
            each = list(map(_verl_arguments, answers))
            offered = {f"{name}s": [arguments[name] for arguments in each] for name in each[0]}
        elif self.batched or self.names[:1] == ["reward_input"]:
            items = [_easyr1_item(answer) for answer in answers]
            offered = {self.names[0]: items if self.batched else items[0]}
        elif "solution_str" in self.names:
            offered = _verl_arguments(answers[0])
        else:
            offered = {**record.fields, "response": text, "prompt": record.problem, "record": record}
            offered |= {"answer": record.answer, "ground_truth": record.answer}
            offered |= {"episode": episode} if episode or "episode" not in offered else {}
            if "environment" in self.names and (episode or "environment" not in offered):
                offered["environment"] = _environment(answers[0]) or offered.get("environment")
            offered |= {"truncated": truncated} if "truncated" in self.names else {}
            if self.names and "response" not in self.names:  # other names: the response, then the answer
                offered[self.names[0]] = text
            second = self.parameters[1] if len(self.parameters) > 1 else None
            if second and second.default is second.empty:
                offered.setdefault(second.name, record.answer)
        return {k: v for k, v in {**offered, **self.kwargs}.items() if self.takes_all or k in self.names}

    def read(self, result: Any, count: int) -> list[Components | Failure]:
        """One outcome per answer, from what the function returned."""
        results = _plain(result) if self.batched else [result]
        if not isinstance(results, list | tuple) or len(results) != count:
            return [Failure("invalid", f"returned {brief(result)} for {count} responses")] * count
        optional = "completions" in self.names  # in TRL's convention None means "does not apply", here no components
        return [{} if optional and item is None else _components(item) for item in results]


def _verl_arguments(answer: Answer) -> dict[str, Any]:
    return {
        "data_source": answer.record.fields.get("data_source", answer.record.source),
        "solution_str": answer.text,
        "ground_truth": answer.record.answer,
        "extra_info": answer.record.fields.get("extra_info") or {},
    }


def _trl_arguments(answers: Sequence[Answer]) -> dict[str, Any]:
    records = [answer.record for answer in answers]
    columns = {key: [r.fields.get(key) for r in records] for key in {key for r in records for key in r.fields}}
    return {
        "answer": [record.answer for record in records],
        "ground_truth": [record.answer for record in records],
        **{key: values for key, values in columns.items() if key != "prompt"},
        "prompts": [record.problem for record in records],
        "completions": [
            text if isinstance(record.problem, str) else [{"role": "assistant", "content": text}]
            for text, _, record, *_ in answers
        ],
        "completion_ids": [list(answer.ids) for answer in answers],
        **({"episodes": [a.episode for a in answers]} if "episodes" not in columns or answers[0].episode else {}),
    }


def _easyr1_item(answer: Answer) -> dict[str, Any]:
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
