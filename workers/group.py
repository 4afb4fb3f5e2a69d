"""The controller's handle on its workers: send each rank its groups, and put the answers back in row order."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from orarl.algorithm.groups import group_rows
from orarl.algorithm.prefix_groups import families
from orarl.batch import Metrics, take
from orarl.runtime.process import release_memory
from orarl.types import Media, Prompt
from orarl.workers.model.head import Scores
from orarl.workers.rollout.interface import Completion, Request
from orarl.workers.worker import Worker
from orarl.workers.worker_config import WorkerConfig

if TYPE_CHECKING:
    from verl import DataProto

SLACK = 1.25  # of an even share, which questions on one stem may take on one rank


class WorkerGroup:
    """The ranks, as the controller sees them. A method is named as `Worker.call` takes it."""

    world_size: int

    def scatter(self, method: str | Callable[..., Any], shares: Sequence[Any], *args: Any) -> list[Any]:
        """Call `method(share, *args)` on every rank, each with its own share."""
        return self._call(method, [(share, *args) for share in shares])

    def broadcast(self, method: str | Callable[..., Any], *args: Any) -> list[Any]:
        return self._call(method, [args] * self.world_size)

    def _call(self, method: str | Callable[..., Any], arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        raise NotImplementedError

    def _stream(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> Generator[tuple[int, Any], None, None]:
        """What a generator yields on each rank, as it comes, with that rank."""
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError

    def send_weights(self, samplers: Any) -> None:
        """To a group of ranks that only sample."""
        raise NotImplementedError

    def assign(self, costs: Sequence[int], placed: Mapping[int, int] | None = None) -> list[int]:
        """A rank for each group that is not `placed`: the costliest first, each to the rank with the least so far."""
        ranks, loads = dict(placed or {}), [0] * self.world_size
        for group in sorted(range(len(costs)), key=lambda group: (group not in ranks, -costs[group])):
            loads[ranks.setdefault(group, loads.index(min(loads)))] += costs[group]
        return [ranks[group] for group in range(len(costs))]

    def spread(
        self, prompts: Sequence[Prompt], others: Sequence[int] = (), placed: Mapping[int, int] | None = None
    ) -> list[int]:
        """A rank for the group of each prompt, which has `others` tokens besides.

        Questions on one stem stay together, unless that would give one rank more than its share.
        """
        if self.world_size == 1:
            return [0] * len(prompts)
        costs = [prompt.length + own for prompt, own in zip(prompts, others or [0] * len(prompts), strict=True)]
        by_prompt, placed = group_rows(prompts), placed or {}
        kin = [([row for prompt in members for row in by_prompt[prompt]], stem) for members, stem in families(prompts)]
        joint = [sum(costs[row] for row in rows) - stem * (len(rows) - 1) for rows, stem in kin]
        units: list[tuple[list[int], int]] = []
        for (rows, stem), cost in zip(kin, joint, strict=True):
            together = stem and cost * self.world_size <= SLACK * sum(joint) and not placed.keys() & {*rows}
            units += [(rows, cost)] if together else [([row], costs[row]) for row in rows]
        units.sort()
        ranks = self.assign(
            [cost for _, cost in units], {n: placed[rows[0]] for n, (rows, _) in enumerate(units) if rows[0] in placed}
        )
        by_row = {row: rank for (rows, _), rank in zip(units, ranks, strict=True) for row in rows}
        return [by_row[row] for row in range(len(prompts))]

    def balanced(self, data: DataProto) -> np.ndarray:  # [B]
        """Each row's rank, by the tokens that its group has now. One with media stays with its frames and features."""
        columns, lengths = data.non_tensor_batch, data.batch["attention_mask"].sum(1).numpy()
        groups, prompts = list(group_rows(columns["uid"]).values()), columns["prompt"]
        firsts = [prompts[rows[0]] for rows in groups]
        others = [
            sum(p.length for p in set(prompts[rows]) - {prompts[rows[0]]}) + lengths[rows].sum() for rows in groups
        ]
        placed = {n: columns["rank"][rows[0]] for n, rows in enumerate(groups) if prompts[rows[0]].media}
        ranks = np.zeros(len(data), dtype=np.int64)
        for rows, rank in zip(groups, self.spread(firsts, others, placed), strict=True):
            ranks[rows] = rank
        return ranks

    def generate(
        self,
        requests: Sequence[Request],
        ranks: Sequence[int],
        max_new_tokens: int,
        *,
        greedy: bool = False,
        for_update: bool = False,
        most_rows: int | None = None,
        heard: Callable[[int, Completion], None] = lambda place, reply: None,
    ) -> list[Completion]:
        """Each reply is `heard` as it ends, with the place of its request."""
        owned, replies = self._rows(ranks), {}
        arguments = [([requests[row] for row in rows], max_new_tokens, greedy, for_update, most_rows) for rows in owned]
        with closing(self._stream("replier.stream", arguments)) as stream:
            for rank, ended in stream:
                for place, completion in ended:
                    replies[row := int(owned[rank][place])] = completion
                    heard(row, completion)
        return [replies[row] for row in range(len(requests))]

    def load_media(self, prompts: Sequence[Prompt], ranks: Sequence[int]) -> dict[Media, str]:
        """Why some media could not be decoded."""
        results = self.scatter("media.load", self._media(prompts, ranks))
        return {media: why for failures in results for media, why in failures.items()}

    def prefetch_media(self, prompts: Sequence[Prompt], ranks: Sequence[int]) -> None:
        self.scatter("media.prefetch", self._media(prompts, ranks))

    def _media(self, prompts: Sequence[Prompt], ranks: Sequence[int]) -> list[list[Media]]:
        return [[media for row in rows for media in prompts[row].media] for rows in self._rows(ranks)]

    def log_probs(self, data: DataProto, entropy: bool = False) -> Scores:
        results, order = self._on_rows("actor.log_probs", data, entropy)
        return Scores(*(torch.cat(parts)[order] for parts in zip(*results, strict=True)))

    def frozen_log_probs(self, name: str, data: DataProto) -> Tensor:
        results, order = self._on_rows(f"{name}.log_probs", data)
        return torch.cat(results)[order]

    def update(self, data: DataProto, lr: float) -> Metrics:
        results, _ = self._on_rows("actor.update", data, lr)
        sums: Counter[str] = Counter()
        for result in results:
            sums.update(result)
        return {**sums, "actor/grad_norm": results[0]["actor/grad_norm"]}

    def end_step(self, began: float) -> Metrics:
        """How well the ranks were used since `began`, by `time.perf_counter`."""
        tokens, busy, peaks = zip(*self.broadcast("end_step"), strict=True)
        seconds = time.perf_counter() - began
        return {
            "perf/tokens_per_s": sum(tokens) / seconds,
            "perf/mfu": sum(busy) / self.world_size / seconds,
            "perf/peak_gb": max(peaks) / 1e9,
        }

    def _rows(self, ranks: Sequence[int] | np.ndarray) -> list[np.ndarray]:
        return [np.flatnonzero(np.asarray(ranks) == rank) for rank in range(self.world_size)]

    def _on_rows(self, method: str, data: DataProto, *args: Any) -> tuple[list[Any], np.ndarray]:
        """Each rank's answer to its share, and the order that puts their rows back."""
        owned = self._rows(self.balanced(data))
        light = data.select(non_tensor_batch_keys=("uid", "prompt", "is_oracle_row", "response_media"))
        return self.scatter(method, [take(light, rows) for rows in owned], *args), np.concatenate(owned).argsort()


class LocalGroup(WorkerGroup):
    """One worker in the controller's own process: no Ray, no socket, and pdb works."""

    world_size = 1

    def __init__(self, setup: WorkerConfig) -> None:
        self.worker = Worker(setup)

    def _call(self, method: str | Callable[..., Any], arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        return [self.worker.call(method, *arguments[0])]

    def _stream(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> Generator[tuple[int, Any], None, None]:
        with closing(self.worker.call(method, *arguments[0])) as stream:
            yield from ((0, item) for item in stream)

    def close(self) -> None:
        self.worker.replier.close()
        del self.worker
        release_memory()
