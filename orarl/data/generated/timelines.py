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
SIZES = {"train": 2000, "val": 64}
DEFAULT_STEPS = 64
MAX_NEW_TOKENS = 20  # whole seconds below 100 need less than the task allows


def rows(split: str) -> Iterator[dict[str, Any]]:
    """No timeline is in both splits."""
    generator = random.Random(0)
    made: dict[str, dict[str, Any]] = {}
    while len(made) < sum(SIZES.values()):
        spans, now = {}, 0
        for event in generator.sample(EVENTS, 4):
            spans[event] = now, now + generator.randint(3, 15)
            now = spans[event][1]
        timeline = "\n".join(f"{start}-{end}s: {event}" for event, (start, end) in spans.items())
        asked = generator.choice(list(spans))
        content = f"{timeline}\nWhen: {asked}? Reply as <answer>start to end</answer>"
        prompt = [{"role": "user", "content": content}]
        made[timeline] = {"prompt": prompt, "answer": list(spans[asked]), "task": "temporal_grounding"}
    everything = list(made.values())
    return iter(everything[: SIZES["val"]] if split == "val" else everything[SIZES["val"] :])
