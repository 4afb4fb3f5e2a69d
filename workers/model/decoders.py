"""Generate a `DecodeBatch` one token at a time: eagerly, or by replaying a CUDA graph of the step.

A step of a 4B model is over 2,000 small kernels, and Python takes longer to launch them than a GPU takes to run them.
A graph launches them all at once, but fixes every shape and address. So `GraphDecoder` changes those seldom.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from orarl.workers.model.decoding import DecodeBatch
from orarl.workers.model.packing import Segment
from orarl.workers.model.transfer import indices_on

GRAPH_WIDTH_STEP = 256  # the tokens after which a graph is captured again, over more of the KV cache

Step = Callable[[Tensor], Tensor]  # from one token for each row [B] to the next logits [B, V]
Replay = Callable[[], Tensor]  # runs a captured function again, and returns the same tensor with new values
Capture = Callable[[Callable[[], Tensor]], Replay]  # records a function without running it


class Decoder(Protocol):
    """A batch of rows that are generated one token at a time."""

    logits: Tensor  # [B, V], for each row's next token
    # One key for each row at the start. Of the rows with equal keys, one may stand for all, and fork when they differ.
    shares_rows: Sequence[Hashable]

    def feed(self, tokens: Tensor, rows: list[int] | None = None) -> None:
        """Keep only `rows`, if given, and then append one token [B] to each.

        A row that is listed twice forks. It is cheapest if as many rows as possible keep their index.
        """

    def state(self, row: int, ids: Sequence[int], with_prompt: bool = False) -> Segment | None:
        """Return what a later decoder needs to continue a row that was fed `ids`, or None if it must start again.

        The result refers to the row's prompt as its parent, unless `with_prompt` asks for a copy of the prompt too.
        """


class EagerDecoder(Decoder):
    """Runs the model's Python for every token. A row that has ended costs nothing."""

    def __init__(self, batch: DecodeBatch, logits: Tensor, step: Step) -> None:
        self.batch = batch
        self.logits = logits
        self.step = step
        self.shares_rows = list(batch.starts)

    def feed(self, tokens: Tensor, rows: list[int] | None = None) -> None:
        if rows is not None:
            self.batch.select_rows(rows)
        self.batch.reserve_slots()
        self.logits = self.step(tokens)

    def state(self, row: int, ids: Sequence[int], with_prompt: bool = False) -> Segment:
        return self.batch.extract_segment(row, ids, with_prompt)


class GraphDecoder(Decoder):
    """Replays a graph. Rows that have ended stay in it, unread, until they are half of all.

    The first step in each shape is eager, which builds its caches and compiles its kernels. The second is captured.
    """

    def __init__(self, batch: DecodeBatch, logits: Tensor, step: Step, capture: Capture) -> None:
        self.batch = batch
        self.logits = logits
        self.step = step
        self.capture = capture
        self.shares_rows = range(len(logits))  # a row that forked would need a new graph
        self.shape: tuple[int, int] | None = None
        self.replay: Replay | None = None
        self._start_rows(len(logits))

    @torch.inference_mode()
    def feed(self, tokens: Tensor, rows: list[int] | None = None) -> None:
        if rows is not None:
            self._keep_rows([self.live_rows[row] for row in rows])
        self.tokens.index_copy_(0, self.live_index, tokens)
        self.batch.reserve_slots()
        if self.batch.shape != self.shape:
            self.shape = self.batch.shape
            self.replay = None
            logits = self.step(self.tokens)
        else:
            self.replay = self.replay or self.capture(partial(self.step, self.tokens))
            logits = self.replay()
        self.logits = logits.index_select(0, self.live_index)

    def state(self, row: int, ids: Sequence[int], with_prompt: bool = False) -> Segment:
        return self.batch.extract_segment(self.live_rows[row], ids, with_prompt)

    def _start_rows(self, count: int) -> None:
        self.live_rows = list(range(count))  # for each of the caller's rows, that of the batch
        self.live_index = indices_on(self.live_rows, self.batch.device)
        self.tokens = torch.zeros_like(self.live_index)

    def _keep_rows(self, rows: list[int]) -> None:
        forks = len(set(rows)) < len(rows)
        if forks or 2 * len(rows) <= len(self.tokens):
            self.batch.select_rows(rows)
            self._start_rows(len(rows))
        else:
            self.live_rows = rows
            self.live_index = indices_on(rows, self.batch.device)
