"""Score oracles with the run's reward, and refuse a run whose labels do not fit that reward."""

import logging
from collections.abc import Sequence

from tqdm import tqdm

from orarl.errors import InputError, brief
from orarl.runtime.refusals import refuse
from orarl.trainer.dataset.oracles import oracle_of
from orarl.trainer.dataset.training_set import NO_REWARD, STALE_DEMONSTRATION, UNSCORED, Problem
from orarl.types import Example
from orarl.workers.rewards.functions import Components, Failure, Response
from orarl.workers.rewards.pool import MAX_CALL, RewardPool

logger = logging.getLogger(__name__)

MIN_POSITIVE_SCORE = 1e-6
FORMAT_ADVICE = (
    "Write oracles in the reward's format with data.oracle_template, as in '<answer>{{ answer }}</answer>', or in an "
    "oracle field; those are taken as you wrote them. algorithm=grpo trains without oracles."
)
ENVIRONMENT_ADVICE = "Give each record the seed or the fields that its demonstration was recorded with."


class OracleScorer:
    """Scores oracles with one pool of rewards, and gathers what the checks on the whole set need.

    `min_reward` is `data.min_oracle_reward`: a number, or "auto" for anything that a wrong response would not earn.
    """

    def __init__(self, pool: RewardPool, min_reward: float | str) -> None:
        self.pool = pool
        self.min_reward = min_reward
        weighted_prefixes = zip(pool.prefixes, pool.weights, strict=True)
        self.rewarded_prefixes = tuple(prefix for prefix, weight in weighted_prefixes if weight > 0)

        self.failures: list[tuple[Example, Failure]] = []
        self.unrewarded: list[tuple[Example, Problem]] = []
        self.earned_components: set[str] = set()  # those in which some oracle scored other than 0
        self.first_scored: tuple[Example, Components] | None = None  # shown in messages

    def score(self, examples: Sequence[Example], show_progress: bool) -> dict[int, Problem]:
        """Return, by index, the problem of each oracle that cannot be scored or that scores too low."""
        problems = {}
        disable = None if show_progress else True  # With None, tqdm draws only on a terminal.
        bar = tqdm(desc="Scoring oracles", total=len(examples), unit="record", delay=2, leave=False, disable=disable)
        with bar:
            for start in range(0, len(examples), MAX_CALL):
                chunk = examples[start : start + MAX_CALL]
                outcomes = self.pool.score([_as_response(example) for example in chunk])
                for index, outcome in enumerate(outcomes, start):
                    problem = self._judge(examples[index], outcome)
                    if problem:
                        problems[index] = problem
                bar.update(len(chunk))
        return problems

    def check_most_are_rewarded(self, total: int) -> None:
        """Refuse a reward that fails on most oracles or gives most nothing. `total` includes the known right ones."""
        if self.failures:
            example, failure = self.failures[0]
            message = (
                f"The reward fails on {len(self.failures)} of {total} oracles. "
                f"On {example.record.where}, {failure.detail}."
            )
            if 2 * len(self.failures) > total:
                raise InputError(f"{message} Mend the reward, or the oracles: {FORMAT_ADVICE}")
            logger.warning("%s", message)

        if 2 * len(self.unrewarded) > total:
            example, problem = self.unrewarded[0]
            advice = ENVIRONMENT_ADVICE if example.prompt.env_reset else FORMAT_ADVICE
            refuse(
                f"{len(self.unrewarded)} of {total} oracles earn nothing. On {example.record.where}, {problem.detail}. "
                "If a right response scores 0 or less, set data.min_oracle_reward to the least that it scores, or to "
                f"null. Otherwise: {advice}"
            )

    def check_format_is_rewarded(self) -> None:
        """Refuse labels that all get 0 for format. Another function that gives them all 0 may be a penalty."""
        if self.first_scored is None or self.pool.config.function == ["task"]:
            return
        example, scores = self.first_scored
        missed_formats = []
        other_functions = []
        for name in scores:
            if name in self.earned_components or not name.startswith(self.rewarded_prefixes):
                continue
            if "format" in name.lower() and "penal" not in name.lower():
                missed_formats.append(_display_name(name))
            elif name.endswith("/overall"):
                other_functions.append(_display_name(name))

        if missed_formats:
            listed = ", ".join(f"{_display_name(name)} {value:g}" for name, value in scores.items())
            refuse(
                f"The labels earn nothing from {', '.join(missed_formats)}, so as oracles they would teach the wrong "
                f"form. On {example.record.where}, {brief(oracle_of(example).text)} scores: {listed}. {FORMAT_ADVICE}"
            )
        elif other_functions:
            names = ", ".join(other_functions)
            logger.warning("Every oracle gets 0 from %s. Unless that is a penalty: %s", names, FORMAT_ADVICE)

    def _judge(self, example: Example, outcome: Components | Failure) -> Problem | None:
        """Take note of one oracle's outcome, and return its problem if it has one."""
        if isinstance(outcome, Failure):
            self.failures.append((example, outcome))
            # The problem is saved with the run, so it leaves out the text of the error, which may quote a secret.
            return Problem(UNSCORED, outcome.detail.partition(": ")[0])

        if self.first_scored is None:
            self.first_scored = (example, outcome)
        self.earned_components.update(name for name, value in outcome.items() if value)

        if isinstance(self.min_reward, str):
            if self._earns_something(outcome):
                return None
            reason = NO_REWARD
        else:
            if outcome["overall"] >= self.min_reward:
                return None
            reason = f"oracle scores below data.min_oracle_reward={self.min_reward:g}"
        if example.record.ending.demonstration:
            reason = STALE_DEMONSTRATION
        problem = Problem(reason, f"{brief(oracle_of(example).text)} scores {outcome['overall']:g}")
        if not self._earns_something(outcome):
            self.unrewarded.append((example, problem))
        return problem

    def _earns_something(self, scores: Components) -> bool:
        """Return whether these scores beat those of a wrong response, which is taken to score 0."""
        functions = self.pool.config.function
        if "task" in functions:
            task_prefix = self.pool.prefixes[functions.index("task")]
            return scores[f"{task_prefix}overall"] >= MIN_POSITIVE_SCORE
        if scores["overall"] >= MIN_POSITIVE_SCORE or self.pool.is_right(scores):
            return True
        # One function may reward the oracle although a penalty outweighs that in the sum.
        if any(scores.get(f"{prefix}overall", 0) >= MIN_POSITIVE_SCORE for prefix in self.rewarded_prefixes):
            return True
        # On a reward model's scale, 0 means nothing.
        return any(function.is_model for function in self.pool.functions)


def _display_name(component: str) -> str:
    return component.removesuffix("/overall")


def _as_response(example: Example) -> Response:
    oracle = oracle_of(example)
    return Response(oracle.text, oracle.ids.tolist(), example.record, oracle.episode)
