"""The controller's handle on its workers: send each rank its groups, and put the answers back in row order."""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from orarl.batch import Metrics, take
from orarl.process import release_memory
from orarl.types import Media, Prompt
from orarl.workers.model.head import Scores
from orarl.workers.rollout.interface import Completion, Request
from orarl.workers.worker import Setup, Worker

if TYPE_CHECKING:
    from verl import DataProto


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

    def close(self) -> None:
        raise NotImplementedError

    def assign(self, costs: Sequence[int]) -> list[int]:
        """A rank for each group: the costliest first, each to the rank with the least so far."""
        loads, ranks = [(0, rank) for rank in range(self.world_size)], [0] * len(costs)
        for group in sorted(range(len(costs)), key=lambda group: -costs[group]):
            load, ranks[group] = loads[0]
            heapq.heapreplace(loads, (load + costs[group], ranks[group]))
        return ranks

    def generate(
        self,
        requests: Sequence[Request],
        ranks: Sequence[int],
        max_new_tokens: int,
        *,
        greedy: bool = False,
        for_update: bool = False,
    ) -> list[Completion]:
        owned = self._rows(ranks)
        shares = [[requests[row] for row in rows] for rows in owned]
        results = self.scatter("replier.generate", shares, max_new_tokens, greedy, for_update)
        completions = [completion for result in results for completion in result]
        return [completions[index] for index in np.concatenate(owned).argsort()]

    def load_media(self, prompts: Sequence[Prompt], ranks: Sequence[int]) -> dict[Media, str]:
        """Why some media could not be decoded."""
        results = self.scatter("media.load", self._media(prompts, ranks))
        return {media: why for failures in results for media, why in failures.items()}

    def prefetch_media(self, prompts: Sequence[Prompt], ranks: Sequence[int]) -> None:
        self.scatter("media.prefetch", self._media(prompts, ranks))

    def _media(self, prompts: Sequence[Prompt], ranks: Sequence[int]) -> list[list[Media]]:
        return [[media for row in rows for media in prompts[row].media] for rows in self._rows(ranks)]

    def log_probs(self, data: DataProto, entropy: bool = False) -> Scores:
        results = self.scatter("actor.log_probs", self._shares(data), entropy)
        return Scores(*(self._in_row_order(data, parts) for parts in zip(*results, strict=True)))

    def frozen_log_probs(self, name: str, data: DataProto) -> Tensor:
        return self._in_row_order(data, self.scatter(f"{name}.log_probs", self._shares(data)))

    def update(self, data: DataProto, lr: float) -> Metrics:
        results = self.scatter("actor.update", self._shares(data), lr)
        sums: Counter[str] = Counter()
        for result in results:
            sums.update(result)
        return {**sums, "actor/grad_norm": results[0]["actor/grad_norm"]}

    def _rows(self, ranks: Sequence[int]) -> list[np.ndarray]:
        return [np.flatnonzero(np.asarray(ranks) == rank) for rank in range(self.world_size)]

    def _shares(self, data: DataProto) -> list[DataProto]:
        light = data.select(non_tensor_batch_keys=("uid", "prompt", "is_oracle_row", "response_media"))
        return [take(light, rows) for rows in self._rows(data.non_tensor_batch["rank"])]

    def _in_row_order(self, data: DataProto, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts))[np.concatenate(self._rows(data.non_tensor_batch["rank"])).argsort()]


class LocalGroup(WorkerGroup):
    """One worker in the controller's own process: no Ray, no socket, and pdb works."""

    world_size = 1

    def __init__(self, setup: Setup) -> None:
        self.worker = Worker(setup)

    def _call(self, method: str | Callable[..., Any], arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        return [self.worker.call(method, *arguments[0])]

    def close(self) -> None:
        self.worker.replier.close()
        del self.worker
        release_memory()
