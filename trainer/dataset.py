"""Read, tokenise and check every row before step 1, so that no row can stop a run later."""

import gc
import hashlib
import json
import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from tqdm import tqdm

from orarl.config.schema import Config
from orarl.data.columns import TEACHER_KEYS
from orarl.data.model_files import ModelFiles
from orarl.data.prompts import PromptBuilder
from orarl.data.types import Example, Record
from orarl.errors import InputError, brief
from orarl.process import collector_paused
from orarl.tasks import get_task
from orarl.trainer.oracles import build_oracles
from orarl.workers.rewards.functions import Answer, Failure
from orarl.workers.rewards.pool import RewardPool
from orarl.workers.rollout.episodes import Episodes

logger = logging.getLogger(__name__)
CHUNK = 1024


@dataclass
class TrainingSet:
    examples: list[Example] = field(default_factory=list)
    dropped: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # reason -> the rows, in words

    def report(self) -> str:
        total = len(self.examples) + sum(map(len, self.dropped.values()))
        lines = [f"Training rows: {len(self.examples)} of {total} kept."]
        for reason, rows in self.dropped.items():
            lines += [
                f"  {len(rows)} dropped: {reason}",
                *(f"    {row}" for row in rows[:3]),
                *["    ..."] * (len(rows) > 3),
            ]
        return "\n".join(lines)

    def fingerprint(self) -> str:
        """Changes when the prompts, the labels or their order do; not when a file moves or is saved another way."""
        digest = hashlib.sha256()
        for example in self.examples:
            record, fields = example.record, example.record.fields
            label = [
                record.answer,
                record.task,
                example.oracle and example.oracle.text,
                [m.times for m in example.prompt.media],
            ]
            label += [fields.get(key) for key in ("level", "problem_type", *TEACHER_KEYS)]
            digest.update(example.prompt.ids.tobytes() + json.dumps(label, sort_keys=True, default=str).encode())
        return digest.hexdigest()[:16]


class ExampleBuilder:
    def __init__(self, config: Config, files: ModelFiles, rewards: RewardPool) -> None:
        self.config, self.files, self.rewards = config, files, rewards
        self.prompts = PromptBuilder(files, config.data, config.tools.functions)
        self.episodes = Episodes(config.tools, self.prompts.dialogue)

    def close(self) -> None:
        self.episodes.toolbox.close()

    @collector_paused()
    def training(self, records: Sequence[Record]) -> TrainingSet:
        result = TrainingSet()
        for chunk in _chunks(records, "Checking rows"):
            usable = []
            for record, prompt in zip(
                chunk, self.prompts.build(chunk, self.config.media_limits(validation=False)), strict=True
            ):
                if problem := self._prompt_problem(prompt.length) or self._label_problem(record):
                    result.dropped[problem[0]].append(f"{record.where}: {problem[1]}")
                else:
                    usable.append(Example(record, prompt))
            result.examples += self._with_oracles(usable, result.dropped) if self.config.algorithm.oracle else usable
        if not result.examples:
            raise InputError(f"No row is left to train on. {result.report()}")
        return result

    def validation(self, records: Sequence[Record], max_new_tokens: int) -> list[Example]:
        """Validation rows need no oracle and are never dropped, so one that cannot be used is an error."""
        examples = []
        for chunk in _chunks(records, "Checking validation rows"):
            for record, prompt in zip(
                chunk, self.prompts.build(chunk, self.config.media_limits(validation=True)), strict=True
            ):
                if problem := self._context_problem(prompt.length, max_new_tokens) or self._label_problem(record):
                    raise InputError(f"{record.where}: {problem[0]}: {problem[1]}. Fix or remove this validation row.")
                examples.append(Example(record, prompt))
        return examples

    def _prompt_problem(self, length: int) -> tuple[str, str] | None:
        if length > (limit := self.config.data.max_prompt_tokens):
            return f"prompt longer than data.max_prompt_tokens={limit}", f"{length} tokens"
        return self._context_problem(length, self.config.max_new_tokens)

    def _context_problem(self, prompt: int, response: int) -> tuple[str, str] | None:
        if prompt + response > self.files.context:
            reason = f"prompt and response (rollout.max_new_tokens) exceed the model's {self.files.context} positions"
            return reason, f"{prompt} + {response} tokens"
        return None

    def _label_problem(self, record: Record) -> tuple[str, str] | None:
        try:
            if "task" in self.config.reward.function:
                get_task(record.task).truth(record)
        except ValueError as error:
            return "unusable label", str(error)
        return None

    def _with_oracles(self, examples: list[Example], dropped: dict[str, list[str]]) -> list[Example]:
        data, built = self.config.data, []
        for example, oracle in zip(examples, build_oracles(examples, self.prompts, self.episodes), strict=True):
            if isinstance(oracle, str):
                dropped["oracle cannot be built"].append(f"{example.record.where}: {oracle}")
                continue
            problem = self._context_problem(example.prompt.length, len(oracle.ids))
            if len(oracle.ids) > (limit := data.max_oracle_tokens):
                problem = f"oracle longer than data.max_oracle_tokens={limit}", f"{len(oracle.ids)} tokens"
            if problem:
                dropped[problem[0]].append(f"{example.record.where}: {problem[1]}")
            else:
                built.append((Example(example.record, example.prompt, oracle), oracle))

        kept = []
        outcomes = self.rewards.score([Answer(o.text, o.ids.tolist(), e.record, o.episode) for e, o in built])
        for (example, oracle), outcome in zip(built, outcomes, strict=True):
            if isinstance(outcome, Failure):
                dropped["oracle cannot be scored"].append(f"{example.record.where}: {outcome.detail}")
            elif data.min_oracle_reward is not None and outcome["overall"] < data.min_oracle_reward:
                detail = f"{example.record.where}: {brief(oracle.text)} scores {outcome['overall']:g}"
                dropped[f"oracle scores below data.min_oracle_reward={data.min_oracle_reward:g}"].append(detail)
            else:
                kept.append(example)
        return kept


def _chunks(records: Sequence[Record], title: str) -> Iterator[Sequence[Record]]:
    with tqdm(desc=title, total=len(records), unit="row", delay=2, leave=False, disable=None) as bar:
        for start in range(0, len(records), CHUNK):
            yield (chunk := records[start : start + CHUNK])
            gc.collect(0)  # this chunk's own cycles
            bar.update(len(chunk))
