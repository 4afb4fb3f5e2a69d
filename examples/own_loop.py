"""All of RL, top to bottom: a model learns to add, on sums that grow as it gets them right.

python examples/own_loop.py [MODEL] [STEPS]
"""

import random
import re
import sys
from typing import Any

import orarl

MODEL = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = int(sys.argv[2]) if len(sys.argv) > 2 else 30
PROMPTS_PER_STEP = 16
SAMPLES_PER_PROMPT = 8
MAX_DIGITS = 3


def make_sums(count: int, digits: int, seed: int) -> list[dict[str, Any]]:
    """Return records. Each has a prompt, and the columns that the reward reads."""
    rng = random.Random(seed)
    pairs = [(rng.randrange(10**digits), rng.randrange(10**digits)) for _ in range(count)]
    return [{"prompt": f"What is {a} + {b}? Give only the number.", "answer": str(a + b)} for a, b in pairs]


def reward(response: str, answer: str) -> float:
    """Give 1 for the right number alone, and 0.5 for a sentence that ends in it."""
    if response.strip() == answer:
        return 1.0
    return 0.5 if re.findall(r"\d+", response)[-1:] == [answer] else 0.0


with orarl.Trainer(
    model=MODEL,
    train=make_sums(100, MAX_DIGITS, seed=-1),  # shows the trainer what the records look like, and how long they get
    val=make_sums(100, 2, seed=-2),
    reward=reward,
    algorithm="grpo",
    output_dir="runs/own_loop",
    settings={"trainer.steps": STEPS, "rollout.n": SAMPLES_PER_PROMPT, "rollout.max_new_tokens": 16, "actor.lr": 1e-5},
) as trainer:
    digits = 1
    while not trainer.should_stop:
        # 1. Sample a group of responses to each prompt. The batch is a verl DataProto with one row for each response.
        records = make_sums(PROMPTS_PER_STEP, digits, seed=trainer.global_step)
        batch = trainer.rollout(records)

        # 2. Score them.
        batch = trainer.score(batch)
        rewards = batch.batch["token_level_rewards"].sum(dim=1)

        # 3. A response's advantage is how far it beats its group. `trainer.advantages(batch)` would do this for you.
        advantages = rewards.clone()
        for uid in set(batch.non_tensor_batch["uid"]):
            in_group = batch.non_tensor_batch["uid"] == uid
            advantages[in_group] -= rewards[in_group].mean()
        batch.batch["advantages"] = advantages

        # 4. Make the better responses more likely.
        metrics = trainer.update(batch)
        if metrics["reward/mean"] > 0.8:
            digits = min(digits + 1, MAX_DIGITS)

    trainer.save()
    print(f"The validation score is {trainer.metrics['val/score']:.2f}. The model is in {trainer.run.path / 'model'}.")
