"""Decorators that declare how a `Worker` method is dispatched to the ranks, as verl's `@register` does.

On a worker, a decorated method is an ordinary method. On the class, it has `dispatch`, which calls it on a group:

    class Worker:
        @SharePerRank
        def update(self, data: DataProto, lr: float) -> Metrics: ...

    metrics_by_rank = Worker.update.dispatch(group, shares, lr)

mypy checks the arguments and the result of `dispatch` against the method's signature.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from operator import methodcaller
from types import MethodType
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, Protocol, TypeVar, overload

if TYPE_CHECKING:
    from typing_extensions import Self

    from orarl.workers.worker import Worker

P = ParamSpec("P")
Result = TypeVar("Result")
Share = TypeVar("Share")

Call = Callable[["Worker"], Result]  # a method with its arguments, which can be pickled and sent to a rank
Stream = Generator[Result, None, None]


class Ranks(Protocol):
    """The transport to a group's workers. Both methods take one call for each rank."""

    world_size: int

    def run(self, calls: Sequence[Call[Result]]) -> list[Result]:
        """Run each rank's call, and return the results in rank order."""

    def stream(self, calls: Sequence[Call[Stream[Result]]]) -> Stream[tuple[int, Result]]:
        """Run each rank's generator, and yield `(rank, item)` as the items arrive."""


class WorkerMethod(Generic[P, Result]):
    """A method of `Worker` that the controller may call."""

    def __init__(self, function: Callable[Concatenate[Any, P], Result]) -> None:
        self.function = function
        self.__doc__ = function.__doc__

    @overload
    def __get__(self, worker: None, owner: type) -> Self: ...

    @overload
    def __get__(self, worker: Worker, owner: type) -> Callable[P, Result]: ...

    def __get__(self, worker: Worker | None, owner: type) -> Any:
        if worker is None:
            return self
        return MethodType(self.function, worker)

    def bind(self, *args: P.args, **kwargs: P.kwargs) -> Call[Result]:
        """Return the call of this method with these arguments."""
        return methodcaller(self.function.__name__, *args, **kwargs)


class AllRanks(WorkerMethod[P, Result]):
    """Every rank gets the same arguments, and the controller gets every rank's result."""

    def dispatch(self, ranks: Ranks, /, *args: P.args, **kwargs: P.kwargs) -> list[Result]:
        return ranks.run([self.bind(*args, **kwargs)] * ranks.world_size)


class RankZeroResult(WorkerMethod[P, Result]):
    """Every rank gets the same arguments, and the controller gets rank zero's result."""

    def dispatch(self, ranks: Ranks, /, *args: P.args, **kwargs: P.kwargs) -> Result:
        return ranks.run([self.bind(*args, **kwargs)] * ranks.world_size)[0]


class SharePerRank(WorkerMethod[Concatenate[Share, P], Result], Generic[Share, P, Result]):
    """Each rank gets its share as the first argument, and the controller gets every rank's result."""

    def dispatch(self, ranks: Ranks, shares: Sequence[Share], /, *args: P.args, **kwargs: P.kwargs) -> list[Result]:
        return ranks.run([self.bind(share, *args, **kwargs) for share in shares])


class StreamPerRank(WorkerMethod[Concatenate[Share, P], Stream[Result]], Generic[Share, P, Result]):
    """Each rank runs a generator on its share, and the controller gets `(rank, item)` as the items arrive."""

    def dispatch(
        self, ranks: Ranks, shares: Sequence[Share], /, *args: P.args, **kwargs: P.kwargs
    ) -> Stream[tuple[int, Result]]:
        return ranks.stream([self.bind(share, *args, **kwargs) for share in shares])
