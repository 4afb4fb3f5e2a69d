"""The default data: generated timelines, in which the model must find when an event happens."""

import random
from collections.abc import Iterator
from typing import Any

EVENTS = (
    "a man cooks",
    "a dog barks",
    "a girl sings",
    "a car stops",
    "a boy runs",
    "a door opens",
    "a cat sleeps",
    "a woman reads",
    "a bird flies",
    "a baby cries",
    "a phone rings",
    "a train leaves",
)
EVENTS_PER_TIMELINE = 4
MIN_EVENT_S = 3
MAX_EVENT_S = 15

SIZES = {"train": 2000, "val": 64}
DEFAULT_STEPS = 64
MAX_NEW_TOKENS = 20  # two whole numbers below 100 need fewer tokens than the task allows


def rows(split: str) -> Iterator[dict[str, Any]]:
    """Return the rows of the split `train` or `val`. No timeline is in both."""
    generator = random.Random(0)
    rows_by_timeline: dict[str, dict[str, Any]] = {}
    while len(rows_by_timeline) < sum(SIZES.values()):
        spans = _random_spans(generator)
        timeline = "\n".join(f"{start}-{end}s: {event}" for event, (start, end) in spans.items())
        asked_event = generator.choice(list(spans))
        content = f"{timeline}\nWhen: {asked_event}? Reply as <answer>start to end</answer>"
        rows_by_timeline[timeline] = {
            "prompt": [{"role": "user", "content": content}],
            "answer": list(spans[asked_event]),
            "task": "temporal_grounding",
        }

    all_rows = list(rows_by_timeline.values())
    if split == "val":
        return iter(all_rows[: SIZES["val"]])
    return iter(all_rows[SIZES["val"] :])


def _random_spans(generator: random.Random) -> dict[str, tuple[int, int]]:
    """Return the start and the end of each of some events, which follow one another from second 0."""
    spans = {}
    start = 0
    for event in generator.sample(EVENTS, EVENTS_PER_TIMELINE):
        end = start + generator.randint(MIN_EVENT_S, MAX_EVENT_S)
        spans[event] = (start, end)
        start = end
    return spans
