"""For a dry run: show what a wrong response earns, and the best of some cheap cheats. Nothing is decided from it."""

from collections.abc import Callable, Sequence
from statistics import fmean

from orarl.trainer.dataset.oracle_checks import DRY_RUN_RECORDS
from orarl.trainer.stage import Context
from orarl.types import Episode, Example, Turn
from orarl.workers.rewards.functions import Failure, Outcome, Response

WRONG_RESPONSE = "I do not know."
NUMBERS = " ".join(map(str, range(100)))


def describe_reward(context: Context) -> list[str]:
    """Return the lines of the dry run on the reward, as it scores the first few records."""
    algorithm = context.config.algorithm
    examples = context.loader.examples[:DRY_RUN_RECORDS]
    if not algorithm.uses_reward or not algorithm.samples or examples[0].prompt.env_reset:
        return []
    if context.rewards.ranks(examples[0].record):
        return ["Reward: the judge ranks each group, so a single response has no score."]

    scores = []
    for example, outcome in zip(examples, _score(context, examples, lambda _: WRONG_RESPONSE), strict=True):
        if isinstance(outcome, Failure):
            where = example.record.where
            return [f"Reward: on the response {WRONG_RESPONSE!r} to {where}, {outcome.detail}. That counts as wrong."]
        scores.append(outcome["overall"])

    cheat_scores = {}
    for name, cheat in _cheats(context, examples).items():
        outcomes = _score(context, examples, cheat)
        cheat_scores[name] = fmean(min(scores) if isinstance(o, Failure) else o["overall"] for o in outcomes)
    best_cheat = max(cheat_scores, key=cheat_scores.__getitem__)
    return [
        f"Reward: the response {WRONG_RESPONSE!r} scores {fmean(scores):.3f} on the first {len(scores)} records",
        f"The best of {len(cheat_scores)} cheap cheats, {best_cheat}, scores {cheat_scores[best_cheat]:.3f}",
    ]


def _cheats(context: Context, examples: Sequence[Example]) -> dict[str, Callable[[Example], str]]:
    """Return responses that take no skill, by their description."""
    labels = dict.fromkeys(context.oracle_writer.label(example.record) for example in examples)
    all_labels = "\n".join(label for label in labels if label)
    cheats: dict[str, Callable[[Example], str]] = {
        "an empty response": lambda _: "",
        "a copy of the prompt": lambda example: example.record.text,
        "the numbers from 0 to 99": lambda _: NUMBERS,
    }
    if len(labels) > 1:
        cheats["all their labels at once"] = lambda _: all_labels
    return cheats


def _score(context: Context, examples: Sequence[Example], respond: Callable[[Example], str]) -> list[Outcome]:
    responses = []
    for example in examples:
        text = respond(example)
        ids = context.files.tokenizer.encode(text, add_special_tokens=False)
        episode = Episode((Turn(text),)) if example.prompt.is_multi_turn else None
        responses.append(Response(text, ids, example.record, episode))
    return context.rewards.score(responses, retry=False)
