"""Controller time for advantage, selection, correction and MaxEnt, at 8 samples of 512 tokens per prompt."""

import time
from statistics import median

import numpy as np
import torch
from verl import DataProto

from orarl import algorithm

SAMPLES, TOKENS = 8, 512


def seconds(prompts: int) -> float:
    torch.manual_seed(0)
    rows = prompts * (SAMPLES + 1)
    is_oracle = np.arange(rows) >= prompts * SAMPLES
    mask = torch.ones(rows, TOKENS, dtype=torch.long)
    rewards = torch.zeros(rows, TOKENS)
    rewards[:, -1] = torch.rand(rows).where(torch.from_numpy(~is_oracle), 1)
    tensors = {"responses": mask.clone(), "attention_mask": mask, "response_mask": mask.clone()}
    tensors |= {"token_level_scores": rewards, "token_level_rewards": rewards, "rollout_log_probs": rewards.clone()}
    uids = [str(group) for group in (*np.repeat(range(prompts), SAMPLES), *range(prompts))]
    batch = DataProto.from_dict(tensors, {"uid": uids, "is_oracle_row": is_oracle})
    times = []
    for _ in range(7):
        start = time.perf_counter()
        data, _ = algorithm.compute_orarl_advantages(batch)
        data, _ = algorithm.select_orarl_rollouts(
            data, n_rollouts=SAMPLES, prune_ratio=0.5, world_size=1, positive_quota=1, negative_quota=2
        )
        algorithm.apply_maxent_weights(algorithm.correct_orarl_advantages(data)[0])
        times.append(time.perf_counter() - start)
    return median(times)


if __name__ == "__main__":
    from orarl.process import prepare_process

    prepare_process()
    for size in (102, 1024):
        print(f"{size} prompts: {seconds(size):.3f} s")
