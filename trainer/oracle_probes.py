"""Ask the reward which oracles would teach the right thing, by comparing them with replies that we make up."""

import codecs
import re
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import numpy as np

from orarl.algorithm.groups import group_rows
from orarl.data.settings import DataConfig
from orarl.data.teacher import teacher_calls
from orarl.errors import InputError, brief
from orarl.tasks import TASKS
from orarl.tasks.math_answers import final_answer
from orarl.trainer.oracles import STALE, OracleWriter, Problem
from orarl.types import Episode, Example, Record, Turn
from orarl.workers.rewards.functions import Answer, Failure
from orarl.workers.rewards.pool import Outcome, RewardPool

T = TypeVar("T")
SAMPLE = 16  # records that stand for others of their file, task and data_source
MARGIN = 1e-6
WORKING = "Let us work through this step by step.\nFirst we see what is given, and then we check each step.\n\n"
RAMBLING = "and so on " * 300
BARE = "the label is only a final answer, and the reply should reason"
NO_CALLS = "tools are offered, and the record has no tool_calls"
UNSCORED = "oracle cannot be scored"
NO_BETTER = "oracle scores no better than a wrong reply"
ADVICE = (
    "Write oracles in the reward's format with data.oracle_template, as in '<answer>{{ answer }}</answer>', or in an "
    "oracle field; those are taken as you wrote them. algorithm=grpo trains without oracles."
)
IN_ENVIRONMENT = (
    "Give each record the seed or the fields that its demonstration was recorded with. If success scores 0 or less, "
    "set data.min_oracle_reward."
)


def garbled(text: str) -> str:
    """A wrong reply of the same length and layout, so that a reward for length treats both alike."""
    shifted = codecs.encode(text, "rot13").translate(str.maketrans("0123456789", "3456789012"))
    return re.sub(r"[^A-Za-z0-9\s]", lambda match: "!" if match[0] == "?" else "?", shifted)


def _wrong(reply: str, record: Record) -> str:
    """A thought that the prompt opened still ends."""
    parts = reply.partition(record.thinking.closing) if record.thinking.opened else (reply, "", "")
    return garbled(parts[0]) + parts[1] + garbled(parts[2])


def shows_working(reply: str, record: Record) -> bool:
    thought, text = record.thinking.split(reply)
    if thought:
        return True
    if record.task in TASKS and not TASKS[record.task].reasons:  # it writes nothing but the answer
        return False
    rest = re.sub(r"</?\w+>|\\[a-zA-Z]+", " ", text.replace(final_answer(text) or "\0", " ")).strip()
    words = re.findall(r"[\u3040-\u9fff]|\w+", rest)  # Chinese and Japanese have no spaces
    return len(words) >= 12 or ("=" in rest and "\n" in text.strip())


def _spread(items: Sequence[T], count: int) -> list[T]:
    return [items[index] for index in np.linspace(0, len(items) - 1, min(count, len(items))).round().astype(int)]


def _has_calls(record: Record) -> bool:
    return bool(record.ending.demonstration) or teacher_calls(record) is not None


def _total(outcome: Outcome) -> float:
    return -np.inf if isinstance(outcome, Failure) else outcome["overall"]


class OracleJudge:
    """Judges oracles for a method that `samples`, or not. `refuse` is told when the labels do not fit the reward."""

    def __init__(
        self, data: DataConfig, samples: bool, writer: OracleWriter, rewards: RewardPool, refuse: Callable[[str], None]
    ) -> None:
        self.data, self.samples, self.writer, self.rewards, self.refuse = data, samples, writer, rewards, refuse
        self.own_reward = rewards.config.function != ["task"]
        self.worthless: list[str] = []  # records whose oracle earns nothing, in words

    def __call__(
        self, examples: Sequence[Example], chunks: Callable[[list[int]], Iterable[Sequence[int]]]
    ) -> dict[int, Problem]:
        """The problem of each example, by position, whose oracle must not be trained on."""
        problems: dict[int, Problem | None] = {**self._misleading(examples)} if self.samples else {}
        judged = [number for number in range(len(examples)) if number not in problems]
        for chunk in chunks(judged):
            problems |= dict(zip(chunk, self._score([examples[number] for number in chunk]), strict=True))
        unscored = [(n, problem) for n in judged if (problem := problems[n]) and problem.reason == UNSCORED]
        if 2 * len(unscored) > len(judged):
            where, detail = examples[unscored[0][0]].record.where, unscored[0][1].detail
            raise InputError(
                f"The reward fails on {len(unscored)} of {len(judged)} oracles. On {where}, {detail}. Mend the reward, "
                f"or if the oracles' form is the cause: {ADVICE}"
            )
        if 2 * len(self.worthless) > len(judged):
            advice = IN_ENVIRONMENT if examples[0].prompt.scene else ADVICE
            self.refuse(f"{len(self.worthless)} of {len(judged)} oracles earn nothing. {self.worthless[0]}. {advice}")
        return {number: problem for number, problem in problems.items() if problem}

    def _misleading(self, examples: Sequence[Example]) -> dict[int, Problem]:
        """Oracles that score well, and would teach the model to skip its working or its tools."""
        ours = [not self.writer.is_users_own(example.record) for example in examples]
        keys = ((e.record.file, e.record.task, str(e.record.fields.get("data_source"))) for e in examples)
        kinds = list(group_rows(keys, ours).values())
        problems: dict[int, Problem] = {}
        if kinds and self.own_reward and not examples[0].prompt.scene:  # a made-up reply was played in no environment
            sample = _spread([number for kind in kinds for number in _spread(kind, SAMPLE)], 4 * SAMPLE)
            self._check_format([examples[number] for number in sample])
        for kind in kinds:
            if examples[kind[0]].prompt.acts:
                alone = (number for number in kind if not _has_calls(examples[number].record))
                problems |= {number: Problem(NO_CALLS, brief(_text(examples[number]))) for number in alone}
                continue
            bare = [number for number in kind if not shows_working(_text(examples[number]), examples[number].record)]
            if not bare or not self._expects_working([examples[number] for number in _spread(bare, SAMPLE)]):
                bare = [number for number in bare if "<think>" in examples[number].record.asked]
            problems |= {number: Problem(BARE, brief(_text(examples[number]))) for number in bare}
        return problems

    def _expects_working(self, sample: Sequence[Example]) -> bool:
        """Whether the model is told to think, or the reward reads only a reply's ending."""
        record = sample[0].record
        if (
            self.data.template_kwargs["enable_thinking"]
            or record.thinking.opened
            or record.thinking.opening in record.added
        ):
            return True
        alone, after_working = (self._margins(sample, opening) for opening in ("", WORKING))
        return bool(np.mean((alone > MARGIN) & (after_working >= 0.99 * alone)) >= 0.5)

    def _margins(self, sample: Sequence[Example], opening: str) -> np.ndarray:
        """How much more each oracle earns than a wrong reply, when both follow `opening`."""
        right = self._probe(sample, lambda e: opening + _text(e))
        wrong = self._probe(sample, lambda e: opening + garbled(_text(e)))
        wrong_totals = [0.0 if isinstance(outcome, Failure) else _total(outcome) for outcome in wrong]
        return np.subtract(list(map(_total, right)), wrong_totals)

    def _check_format(self, sample: Sequence[Example]) -> None:
        """Refuse labels that miss a part of the reward which a reply in the right form would earn."""
        outcomes = self.rewards.score([_answer(example) for example in sample])
        pairs = [(e, outcome) for e, outcome in zip(sample, outcomes, strict=True) if not isinstance(outcome, Failure)]
        if not pairs:
            return
        sample, scores = [example for example, _ in pairs], [outcome for _, outcome in pairs]
        wrong = self._probe(sample, lambda e: _wrong(_text(e), e.record)) + self._probe(sample[:1], lambda _: RAMBLING)
        everything = [outcome for outcome in (*scores, *wrong) if not isinstance(outcome, Failure)]
        # A penalty also gives an oracle 0, but it gives a rambling reply less.
        parts = [*self.rewards.gains, *(name for name in scores[0] if "format" in name.rpartition("/")[2].lower())]
        missed = [name for name in parts if len({o.get(name) for o in everything}) == 1 and scores[0][name] <= 0]
        cause = f"earn nothing from {', '.join(name.removesuffix('/overall') for name in missed)}"
        if missed in ([], ["overall"]):  # one function may hide a reward for format in its sum
            dressed, plain = (self._probe(sample, form) for form in (_in_tags, lambda e: garbled(_in_tags(e))))
            better = [
                _total(d) > max(map(_total, rest)) + MARGIN for d, *rest in zip(dressed, plain, scores, strict=True)
            ]
            if np.mean(better) <= 0.5:
                return
            cause = "earn less than they would inside the tags that the prompt asks for"
        shown = ", ".join(f"{name.removesuffix('/overall')} {value:g}" for name, value in scores[0].items())
        self.refuse(
            f"The labels {cause}, so as oracles they would teach the wrong form. On {sample[0].record.where}, "
            f"{brief(_text(sample[0]))} scores: {shown}. {ADVICE}"
        )

    def _score(self, examples: Sequence[Example]) -> list[Problem | None]:
        least, answers = self.data.min_oracle_reward, list(map(_answer, examples))
        floors = [-np.inf if least is None else MARGIN if least == "auto" else least] * len(examples)
        # Our tasks give a wrong reply 0, and so is an environment taken to.
        if least == "auto" and (self.own_reward or examples[0].record.own_task) and not examples[0].prompt.scene:
            wrong = [_with_text(answer, _wrong(answer.text, answer.record)) for answer in answers]
            floors = [_total(outcome) + MARGIN for outcome in self.rewards.score(wrong, retry=False)]
        problems: list[Problem | None] = []
        for answer, outcome, floor in zip(answers, self.rewards.score(answers), floors, strict=True):
            if isinstance(outcome, Failure):
                problems.append(Problem(UNSCORED, outcome.detail))
            elif outcome["overall"] >= floor:
                problems.append(None)
            else:
                reason = NO_BETTER if least == "auto" else f"oracle scores below data.min_oracle_reward={least:g}"
                reason = STALE if answer.record.ending.demonstration else reason
                problems.append(Problem(reason, detail := f"{brief(answer.text)} scores {outcome['overall']:g}"))
                self.worthless += [f"On {answer.record.where}, {detail}"] * (outcome["overall"] < MARGIN)
        return problems

    def _probe(self, sample: Sequence[Example], reply: Callable[[Example], str]) -> list[Outcome]:
        texts = list(map(reply, sample))
        made_up = zip(sample, texts, self.writer.files.codec.encode(texts), strict=True)
        answers = [_with_text(_answer(example), text)._replace(ids=ids.tolist()) for example, text, ids in made_up]
        return self.rewards.score(answers, retry=False)


def _text(example: Example) -> str:
    assert example.oracle is not None
    return example.oracle.text


def _answer(example: Example) -> Answer:
    assert example.oracle is not None
    return Answer(example.oracle.text, example.oracle.ids.tolist(), example.record, example.oracle.episode)


def _with_text(answer: Answer, text: str) -> Answer:
    episode = answer.episode and Episode((Turn(text),))  # with no calls, as a reward may look at those alone
    return answer._replace(text=text, episode=episode)


def _in_tags(example: Example) -> str:
    """The oracle in the last pair of tags that the prompt shows, after some working in any others."""
    *others, last = list(dict.fromkeys(re.findall(r"</(\w+)>", example.record.asked))) or [""]
    if not last or f"</{last}>" in _text(example):
        return _text(example)
    return "".join(f"<{tag}>\nLet us see.\n</{tag}>\n" for tag in others) + f"<{last}>\n{_text(example)}\n</{last}>\n"
