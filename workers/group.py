"""The controller's handle on the workers. It sends each rank its share, and puts the results back in order."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from orarl.algorithm.objective import Objective
from orarl.batch import Metrics, take
from orarl.runtime.heap import release_memory
from orarl.tasks.video.mask_metrics import MaskOverlap
from orarl.types import Media, Prompt
from orarl.workers import placement
from orarl.workers.dispatch import Call, Result, Stream
from orarl.workers.model.head import Scores, concatenate_scores
from orarl.workers.rollout.interface import Completion, Request
from orarl.workers.segmenter import SegmentationJob
from orarl.workers.worker import Worker
from orarl.workers.worker_config import WorkerConfig

if TYPE_CHECKING:
    from verl import DataProto

# The non-tensor columns that a worker reads. The rest, such as the records, stay with the controller.
WORKER_COLUMNS = ("uid", "prompt", "is_oracle_row", "response_media")


class WorkerGroup:
    """All the ranks, used as one model. Subclasses supply the transport: `run`, `stream` and `close`."""

    world_size: int

    # Rollout

    def assign_ranks(self, prompts: Sequence[Prompt]) -> list[int]:
        """Return the rank that should sample each prompt's group."""
        return placement.assign_groups(prompts, [prompt.length for prompt in prompts], self.world_size)

    def generate(
        self,
        requests: Sequence[Request],
        ranks: Sequence[int],
        max_new_tokens: int,
        *,
        greedy: bool = False,
        for_update: bool = False,
        max_rows: int | None = None,
        on_completion: Callable[[int, Completion], None] | None = None,
    ) -> list[Completion]:
        """Run each request on its rank, and return the completions in the order of the requests.

        `on_completion(index, completion)` is called as each one ends, so that rewards can overlap with generation.
        With `for_update`, the workers keep what the update can reuse. `max_rows` limits the rows decoded at a time.
        """
        rows_by_rank = self._rows_by_rank(ranks)
        shares = [[requests[row] for row in rows] for rows in rows_by_rank]
        stream = Worker.generate.dispatch(
            self, shares, max_new_tokens, greedy=greedy, for_update=for_update, max_rows=max_rows
        )
        completions = {}
        with closing(stream):
            for rank, ended in stream:
                for index, completion in ended:
                    row = int(rows_by_rank[rank][index])
                    completions[row] = completion
                    if on_completion is not None:
                        on_completion(row, completion)
        return [completions[row] for row in range(len(requests))]

    def load_media(self, prompts: Sequence[Prompt], ranks: Sequence[int]) -> dict[Media, str]:
        """Decode each prompt's media on its rank, and return the reason for each one that failed."""
        failures: dict[Media, str] = {}
        for rank_failures in Worker.load_media.dispatch(self, self._media_by_rank(prompts, ranks)):
            failures.update(rank_failures)
        return failures

    def prefetch_media(self, prompts: Sequence[Prompt], ranks: Sequence[int]) -> None:
        """Start to decode each prompt's media on its rank, in the background."""
        Worker.prefetch_media.dispatch(self, self._media_by_rank(prompts, ranks))

    def segment(self, jobs: Sequence[SegmentationJob], folder: str) -> list[MaskOverlap]:
        """Make each job's masks with the SAM2 model in `folder`, and return their overlaps with the record's masks."""
        size = self.world_size
        overlaps = Worker.segment.dispatch(self, [jobs[rank::size] for rank in range(size)], folder)
        return [overlaps[index % size][index // size] for index in range(len(jobs))]

    # Training

    def log_probs(self, data: DataProto, entropy: bool = False) -> Scores:  # each [B, R]
        """Return the actor's log-probs, without gradient. With `entropy`, the entropy is exact."""
        shares, row_order = self._split(data)
        scores_by_rank = Worker.log_probs.dispatch(self, shares, entropy)
        return concatenate_scores(scores_by_rank).map(lambda values: values[row_order])

    def frozen_log_probs(self, name: str, data: DataProto) -> Tensor:  # [B, R]
        """Return the log-probs of a frozen model, such as the reference."""
        shares, row_order = self._split(data)
        return torch.cat(Worker.frozen_log_probs.dispatch(self, shares, name))[row_order]

    def update(self, data: DataProto, lr: float) -> Metrics:
        """Take one optimiser step on these rows, and return its metrics."""
        shares, _ = self._split(data)
        metrics_by_rank = Worker.update.dispatch(self, shares, lr)
        # Each rank has divided by the counts of the whole batch, so the metrics add up. The norm is global already.
        sums: Counter[str] = Counter()
        for metrics in metrics_by_rank:
            sums.update(metrics)
        return {**sums, "actor/grad_norm": metrics_by_rank[0]["actor/grad_norm"]}

    def set_objective(self, objective: Objective) -> None:
        """Minimise this objective in all later updates."""
        Worker.set_objective.dispatch(self, objective)

    def reset_optimizer(self) -> None:
        """Zero the optimiser's moments and its count of steps."""
        Worker.reset_optimizer.dispatch(self)

    def ema_update(self, name: str, decay: float) -> float:
        """Set a frozen model to `decay * itself + (1 - decay) * actor`, and return the share of weights that moved."""
        return Worker.ema_update.dispatch(self, name, decay)

    def end_step(self, start_time: float) -> Metrics:
        """Free what the step kept, and return its throughput since `start_time`, a value of `time.perf_counter`."""
        usages = Worker.end_step.dispatch(self)
        seconds = time.perf_counter() - start_time
        return {
            "perf/tokens_per_s": sum(usage.tokens for usage in usages) / seconds,
            "perf/mfu": sum(usage.busy_seconds for usage in usages) / self.world_size / seconds,
            "perf/peak_gb": max(usage.peak_bytes for usage in usages) / 1e9,
        }

    def send_weights(self, samplers: WorkerGroup) -> None:
        """Send the trained weights to a group that only samples. Only Ray has such groups."""
        raise NotImplementedError

    # Checkpoints and exports

    def save_checkpoint(self, folder: Path) -> None:
        """Write the trained weights and the optimiser's state."""
        Worker.save_checkpoint.dispatch(self, folder)

    def load_checkpoint(self, folder: Path) -> list[str]:
        """Restore a checkpoint of any world size, and return the names of the frozen models that it lacks."""
        return Worker.load_checkpoint.dispatch(self, folder)

    def export(self, model_folder: Path, adapter_folder: Path) -> None:
        """Write a plain transformers model, and the LoRA adapter if there is one."""
        Worker.export.dispatch(self, model_folder, adapter_folder)

    def weights_version(self) -> list[int]:
        """Return a number for each rank, which grows whenever anything that a checkpoint holds starts to change."""
        return Worker.weights_version.dispatch(self)

    # Descriptions

    def compute_dtype(self) -> str:
        """Return the name of the dtype that the model computes in, such as "float32"."""
        return Worker.compute_dtype.dispatch(self)

    def describe(self) -> str:
        """Describe the device, the precision and the backend, for the log."""
        description = Worker.describe.dispatch(self)
        return description if self.world_size == 1 else f"{self.world_size} ranks, each on {description}"

    def describe_engine(self) -> str:
        """Name the engine that generates, for the log."""
        return Worker.describe_engine.dispatch(self)

    def describe_memory(self) -> str:
        """Describe the memory plan, for the log."""
        return Worker.describe_memory.dispatch(self)

    # Transport

    def run(self, calls: Sequence[Call[Result]]) -> list[Result]:
        """Run each rank's call, and return the results in rank order."""
        raise NotImplementedError

    def stream(self, calls: Sequence[Call[Stream[Result]]]) -> Stream[tuple[int, Result]]:
        """Run each rank's generator, and yield `(rank, item)` as the items arrive."""
        raise NotImplementedError

    def close(self) -> None:
        """Stop the workers, and free their memory."""
        raise NotImplementedError

    def _split(self, data: DataProto) -> tuple[list[DataProto], np.ndarray]:
        """Return each rank's rows, and the permutation that puts their concatenated results back in row order."""
        rows_by_rank = self._rows_by_rank(placement.assign_rows(data, self.world_size))
        data = data.select(non_tensor_batch_keys=WORKER_COLUMNS)
        shares = [take(data, rows) for rows in rows_by_rank]
        return shares, np.concatenate(rows_by_rank).argsort()

    def _rows_by_rank(self, ranks: Sequence[int] | np.ndarray) -> list[np.ndarray]:
        return [np.flatnonzero(np.asarray(ranks) == rank) for rank in range(self.world_size)]

    def _media_by_rank(self, prompts: Sequence[Prompt], ranks: Sequence[int]) -> list[list[Media]]:
        shares: list[list[Media]] = [[] for _ in range(self.world_size)]
        for prompt, rank in zip(prompts, ranks, strict=True):
            shares[rank].extend(prompt.media)
        return shares


class LocalGroup(WorkerGroup):
    """One worker in the controller's process. It needs no Ray and no socket, and pdb works in it."""

    world_size = 1

    def __init__(self, config: WorkerConfig) -> None:
        self.worker = Worker(config)

    def run(self, calls: Sequence[Call[Result]]) -> list[Result]:
        return [calls[0](self.worker)]

    def stream(self, calls: Sequence[Call[Stream[Result]]]) -> Stream[tuple[int, Result]]:
        with closing(calls[0](self.worker)) as items:
            for item in items:
                yield 0, item

    def close(self) -> None:
        self.worker.close()
        del self.worker
        release_memory()
