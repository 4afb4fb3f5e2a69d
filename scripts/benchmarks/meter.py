"""Where our step's time goes. It clocks the few large operations, as a profiler would slow the many small ones."""

import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from orarl.workers.backends.cpu import linear


class Meter:
    def __init__(self) -> None:
        self.steps: list[dict[str, float]] = []
        self.next_step()

    def next_step(self) -> None:
        self.steps.append(defaultdict(float))

    def replacements(self) -> dict[tuple[Any, str], Any]:
        """The functions to put in place of the trainer's, by owner and name."""
        multiply = self._clocked("products", linear.product)
        attend = self._clocked("attention", F.scaled_dot_product_attention)

        def product(a: Tensor, b: Tensor, onto: Tensor | None = None, gradient: bool = False) -> Tensor:
            self.steps[-1]["flops"] += 2 * a.numel() * b.shape[0]
            return multiply(a, b, onto, gradient)

        def attention(*args: Any, **options: Any) -> Tensor:
            output = attend(*args, **options)
            if output.grad_fn is not None:
                output.grad_fn.register_prehook(lambda *_: self._mark("attention", -1))
                output.grad_fn.register_hook(lambda *_: self._mark("attention", 1))
            return output

        return {
            (linear, "product"): product,
            (F, "scaled_dot_product_attention"): attention,
        }

    def _clocked(self, kind: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def clocked(*args: Any, **options: Any) -> Any:
            self._mark(kind, -1)
            result = function(*args, **options)
            self._mark(kind, 1)
            return result

        return clocked

    def _mark(self, kind: str, sign: int) -> None:  # -1 at a start, 1 at an end
        self.steps[-1][f"time/{kind}_s"] += sign * time.perf_counter()
