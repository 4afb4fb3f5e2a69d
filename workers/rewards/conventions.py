"""Call a reward function and read its result, whether it was written for orarl, verl, TRL or EasyR1."""

import asyncio
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from numbers import Real
from typing import Any

from orarl import plugins
from orarl.errors import InputError, brief
from orarl.redaction import redact_message
from orarl.runtime.python_values import to_python
from orarl.runtime.refusals import refuse
from orarl.types import Record
from orarl.workers.rewards.arguments import easyr1_input, trl_arguments, verl_arguments, verl_batch_arguments
from orarl.workers.rewards.classifier import Classifier, is_classifier
from orarl.workers.rewards.functions import BUILT_IN, ERROR, INVALID, Failure, Outcome, Response

EASYR1_LIST_NAMES = ("reward_inputs", "inputs", "items", "batch", "samples", "rows")
RESPONSE_NAMES = ("response", "completion")
# The arguments through which a function in our convention can learn what the model did.
ROLLOUT_NAMES = (*RESPONSE_NAMES, "episode", "environment", "truncated")
# What a function typically raises when the text is not as it expects.
PARSING_ERRORS = (ValueError, LookupError, AttributeError, TypeError, ArithmeticError, SyntaxError, AssertionError)
MAX_MAGNITUDE = 1e30  # A larger score counts as not finite.


class Convention(Enum):
    """The framework that a function was written for. docs/rewards.md has the signature of each."""

    ORARL = auto()
    TRL = auto()
    VERL = auto()
    VERL_BATCH = auto()
    EASYR1 = auto()
    EASYR1_BATCH = auto()


def detect_convention(parameters: Sequence[inspect.Parameter]) -> Convention:
    """Tell a function's convention from the names of its parameters."""
    names = [parameter.name for parameter in parameters]
    if "completions" in names:
        return Convention.TRL
    if "solution_strs" in names:
        return Convention.VERL_BATCH
    if "solution_str" in names:
        return Convention.VERL
    if not names or any(name in names for name in RESPONSE_NAMES):
        return Convention.ORARL
    if names[0] in EASYR1_LIST_NAMES or "list[dict" in str(parameters[0].annotation).lower():
        return Convention.EASYR1_BATCH
    if names[0] == "reward_input":
        return Convention.EASYR1
    return Convention.ORARL


class RewardFunction:
    """One entry of `reward.function`. Only one that is `batched` may be given more than one response in a call."""

    ranks = False  # whether it only compares the responses of one group, so that its scores mean nothing across groups
    keeps_time = False  # whether it applies `reward.timeout_s` itself

    def __init__(self, import_path: str, kwargs: Mapping[str, Any], device: str = "cpu") -> None:
        self.reference = import_path
        self.kwargs = kwargs
        self.is_model = is_classifier(import_path)
        self.function: Callable[..., Any]
        if self.is_model:
            model = Classifier(import_path, device)
            self.function = model
            self.name = model.name
        else:
            self.function = BUILT_IN.get(import_path) or plugins.load(import_path, "reward.function")
            self.name = plugins.short_name(import_path)

        parameters = inspect.signature(self.function).parameters.values()
        self.takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)  # whether it has **kwargs
        self.parameters = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        self.names = [p.name for p in self.parameters]
        self.required = [p.name for p in self.parameters if p.default is p.empty and p.name not in kwargs]
        self.convention = detect_convention(self.parameters)
        self.batched = self.convention in (Convention.TRL, Convention.VERL_BATCH, Convention.EASYR1_BATCH)
        call_method = type(self.function).__call__
        self.is_async = inspect.iscoroutinefunction(self.function) or inspect.iscoroutinefunction(call_method)

    def check(self, record: Record) -> None:
        """Refuse a function that would not see the response, or that has an argument which this record cannot fill."""
        response = Response("", [], record)
        if self.convention is Convention.ORARL:
            if self._misses_response(record):
                refuse(
                    f"reward.function={self.reference} takes ({', '.join(self.names)}), and none of those names the "
                    "model's response. Arguments are filled by name: call that one response, and the label answer."
                )
            unfilled = self._unfilled(self._named_arguments(response))
            if unfilled:
                refuse(self._unfilled_message(unfilled[0], record))
        unfilled = self._unfilled(self._bind([response]))
        if unfilled:
            raise InputError(self._unfilled_message(unfilled[0], record))

    def split_into_calls(self, responses: Sequence[Response]) -> list[list[int]]:
        """Return the indices of the responses of each call."""
        rows = list(range(len(responses)))
        return [rows] if self.batched else [[row] for row in rows]

    def take_usage(self) -> dict[str, int]:
        """Return what its calls have cost since this was last asked, as metrics."""
        return {}

    def score(self, responses: Sequence[Response]) -> list[Outcome]:
        """Call a sync function once, and return an outcome for each response. An exception fails them all."""
        try:
            return self._read_result(self._call(responses), len(responses))
        except (Exception, SystemExit) as error:
            return [_failure_from(error)] * len(responses)

    async def score_async(self, responses: Sequence[Response]) -> list[Outcome]:
        """Do as `score` does, for an async function. A timeout is left to the caller, who has set the time limit."""
        try:
            return self._read_result(await self._call(responses), len(responses))
        except asyncio.TimeoutError:
            raise
        except Exception as error:
            return [_failure_from(error)] * len(responses)

    def _call(self, responses: Sequence[Response]) -> Any:
        arguments = self._bind(responses)
        positional = [arguments.pop(p.name, p.default) for p in self.parameters if p.kind is p.POSITIONAL_ONLY]
        return self.function(*positional, **arguments)

    def _bind(self, responses: Sequence[Response]) -> dict[str, Any]:
        """Return the arguments of a call: those that the function takes, of `reward.kwargs` and its convention's."""
        offered = self._offered_arguments(responses)
        offered.update(self.kwargs)
        if self.takes_all:
            return offered
        return {name: offered[name] for name in self.names if name in offered}

    def _offered_arguments(self, responses: Sequence[Response]) -> dict[str, Any]:
        first = responses[0]
        if self.convention is Convention.ORARL:
            named = self._named_arguments(first)
            return named | self._positional_fallback(named, first)
        if self.convention is Convention.TRL:
            arguments = trl_arguments(responses)
            has_environment = first.episode is not None and first.episode.environment is not None
            if "environments" in self.names or (self.takes_all and has_environment):
                arguments["environments"] = [_restore_environment(response) for response in responses]
            return arguments
        if self.convention is Convention.VERL:
            return verl_arguments(first)
        if self.convention is Convention.VERL_BATCH:
            return verl_batch_arguments(responses)
        if self.convention is Convention.EASYR1:
            return {self.names[0]: easyr1_input(first)}
        return {self.names[0]: [easyr1_input(response) for response in responses]}

    def _named_arguments(self, response: Response) -> dict[str, Any]:
        """Return what our convention offers. These are the record's fields, and the names in docs/rewards.md."""
        record = response.record
        arguments = {**record.fields, **_record_arguments(record), "response": response.text}
        response_name = self._response_parameter(record)
        if response_name:
            arguments[response_name] = response.text
        if "label" in self.required:
            arguments.setdefault("label", record.answer)
        if response.episode or "episode" not in arguments:
            arguments["episode"] = response.episode
        if "environment" in self.names:
            arguments["environment"] = _restore_environment(response) or arguments.get("environment")
        if "truncated" in self.names:
            arguments["truncated"] = response.truncated
        return arguments

    def _positional_fallback(self, named: dict[str, Any], response: Response) -> dict[str, Any]:
        """Read a signature whose names say nothing, such as `f(predicted, gold)`, as `f(response, answer)`.

        This is empty for every function that `check` accepts. It serves a run for which that refusal is waived.
        """
        unfilled = self._unfilled(named)
        arguments: dict[str, Any] = {}
        if self.names and (self._misses_response(response.record) or self.names[0] in unfilled):
            arguments[self.names[0]] = response.text
        if len(self.names) > 1 and self.names[1] in unfilled:
            arguments[self.names[1]] = response.record.answer
        return arguments

    def _response_parameter(self, record: Record) -> str | None:
        """Return the name of the parameter that gets the response, if there is one.

        The first required one may have any name that means nothing else, as in `f(output, answer)`. That does not hold
        in `f(query, output, answer)`, where another could be meant.
        """
        for name in RESPONSE_NAMES:
            if name in self.names:
                return name
        if not self.required:
            return None
        first, *others = self.required
        reserved = (*_record_arguments(record), *ROLLOUT_NAMES, "label")
        if first in reserved or first in record.fields:
            return None
        if any(name not in reserved for name in others):
            return None
        return first

    def _misses_response(self, record: Record) -> bool:
        """Tell whether no argument would show the function what the model did."""
        if self.takes_all and not self.names:
            return False
        if self._response_parameter(record):
            return False
        return not any(name in self.names for name in ROLLOUT_NAMES)

    def _unfilled(self, arguments: Mapping[str, Any]) -> list[str]:
        return [name for name in self.required if name not in arguments]

    def _unfilled_message(self, name: str, record: Record) -> str:
        return (
            f"reward.function={self.reference} takes {name!r}, which {record.where} does not have. If that is the "
            "label, call it answer. Otherwise add that field, give the argument a default, or set it in reward.kwargs."
        )

    def _read_result(self, result: Any, count: int) -> list[Outcome]:
        """Return an outcome for each of `count` responses. It is empty where a TRL function does not apply."""
        values = to_python(result) if self.batched else [result]
        if not isinstance(values, list | tuple) or len(values) != count:
            return [Failure(INVALID, f"returned {brief(result)} for {count} responses")] * count
        outcomes: list[Outcome] = []
        for value in values:
            if self.convention is Convention.TRL and _is_none_or_nan(value):
                outcomes.append({})
            else:
                outcomes.append(_read_score(value))
        return outcomes


def _record_arguments(record: Record) -> dict[str, Any]:
    return {"prompt": record.problem, "record": record, "answer": record.answer, "ground_truth": record.answer}


def _restore_environment(response: Response) -> Any:
    if response.episode is None or response.episode.environment is None:
        return None
    return response.episode.environment.restore()


def _read_score(score: Any) -> Outcome:
    """Read a number, or a dict whose `overall` or `score` is the reward. Other entries stay if they are numbers."""
    entries = dict(score) if isinstance(score, Mapping) else {"overall": score}
    entries.setdefault("overall", entries.get("score"))
    components = {}
    for name, entry in entries.items():
        value = to_python(entry)
        if isinstance(value, Real) and math.isfinite(value) and abs(float(value)) < MAX_MAGNITUDE:
            components[str(name)] = float(value)
    if "overall" not in components:
        return Failure(INVALID, f"returned {brief(score)}, not a finite number", parsing=True)
    return components


def _failure_from(error: BaseException) -> Failure:
    detail = redact_message(f"raised {type(error).__name__}: {error}")
    return Failure(ERROR, detail, parsing=isinstance(error, PARSING_ERRORS))


def _is_none_or_nan(score: Any) -> bool:
    value = to_python(score)
    return value is None or (isinstance(value, float) and math.isnan(value))
