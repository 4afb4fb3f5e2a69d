"""Sequences that share prefixes, laid end to end in one forward pass with no padding."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from os.path import commonprefix
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from orarl.types import Media

if TYPE_CHECKING:
    from orarl.workers.backends import Backend


class KeyValues(NamedTuple):
    """What an attention layer keeps of a segment's own tokens."""

    keys: Tensor  # [1, kv heads, tokens, D]
    values: Tensor


class BlockKeys(NamedTuple):
    """What the indexer of a sparse attention layer keeps of a segment's own tokens."""

    keys: Tensor  # [1, 1, tokens, D]


class Recurrent(NamedTuple):
    """What stands for everything up to a segment's end: linear attention's memory, or a convolution's last inputs."""

    value: Tensor  # [1, ...]


LayerState = KeyValues | BlockKeys | Recurrent
StateKey = int | tuple[int, str]  # a layer's number, with a name for each further state of that layer


State = TypeVar("State", bound=LayerState)


def joined(states: Sequence[State]) -> State:
    """Return the state of a whole path, from those of its segments."""
    last = states[-1]
    if len(states) == 1 or isinstance(last, Recurrent):
        return last
    kind: Any = type(last)
    return kind(*(torch.cat(parts, 2) for parts in zip(*states, strict=True)))


class MediaSpan(NamedTuple):
    """The features of an image or a video that a segment holds, in the place of its feature tokens."""

    media: Media
    features: slice


@dataclass(eq=False)
class Segment:
    """Tokens that see themselves and their parent: a prompt, a response that continues one, or a part of either."""

    ids: Tensor  # [n]
    parent: Segment | None = None
    keep: bool = False  # whether a pass stores `state` and `last_hidden`, for later passes to continue from
    state: dict[StateKey, LayerState] = field(default_factory=dict)
    last_hidden: Tensor | None = None  # [H]
    media: Sequence[MediaSpan] = ()  # in order
    positions: Tensor | None = None  # [axes, n], where media make them more than a count

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def ancestors(self) -> list[Segment]:
        return [*self.parent.ancestors, self.parent] if self.parent is not None else []

    @property
    def start(self) -> int:
        """How many tokens come before this segment."""
        return sum(map(len, self.ancestors))

    @property
    def first_position(self) -> int:
        return 0 if self.parent is None else self.parent.next_position

    @cached_property
    def next_position(self) -> int:
        """Where a continuation starts, on every axis: after the largest position so far."""
        return self.first_position + len(self) if self.positions is None else int(self.positions.max()) + 1

    def positions_to(self, length: int) -> Tensor:  # [axes, length]
        """The positions of this segment's tokens, and of any that follow."""
        if self.positions is None:
            return torch.arange(length)[None] + self.first_position
        onward = torch.arange(length - len(self)) + self.next_position
        return torch.cat([self.positions, onward.expand(len(self.positions), -1)], 1)

    def tensors(self) -> list[Tensor]:
        assert self.last_hidden is not None
        return [self.last_hidden, *(tensor for state in self.state.values() for tensor in state)]

    def detached(self) -> Segment:
        """An encoded segment, cut from its graph. Gradients gather in the copy's `tensors()`."""
        assert self.last_hidden is not None
        state = {layer: type(state)(*map(_leaf, state)) for layer, state in self.state.items()}
        copy = replace(self, keep=False, state=state, last_hidden=_leaf(self.last_hidden))
        copy.next_position = self.next_position
        return copy


def _leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)


def tree(
    rows: Iterable[tuple[int, ...]], parent: Segment | None, least: int, start: int = 0
) -> dict[tuple[int, ...], list[Segment]]:
    """For each distinct row, the segments that spell it from `start` on. Rows share those on which they agree, if that
    is for `least` tokens or to their ends. Read in order, the result names every segment before its children."""
    paths: dict[tuple[int, ...], list[Segment]] = {row: [] for row in sorted(rows)}
    branches = defaultdict(list)
    for row in paths:
        if len(row) > start:
            branches[row[start : start + least]].append(row)
    for branch in branches.values():
        common: Any = commonprefix(branch)
        segment = Segment(torch.tensor(common[start:]), parent)
        paths |= {row: [segment, *rest] for row, rest in tree(branch, segment, least, len(common)).items()}
    return paths


def media_tree(
    rows: Sequence[tuple[tuple[int, ...], Segment | None]], parent: Segment, feature_ids: Sequence[int], least: int
) -> list[list[Segment]]:
    """`tree` for responses that may hold media. Two images have the same tokens, so rows are merged by content.

    Each row is its tokens and, if it has media, itself as one segment: with its spans and its positions.
    """
    # Each feature of each item gets a negative number, as if it were a token.
    numbers: dict[tuple[Media, int], int] = {}
    keys = []
    for ids, whole in rows:
        spans = () if whole is None else whole.media
        features = ((span.media, n) for span in spans for n in range(span.features.start, span.features.stop))
        named = (numbers.setdefault(feature, -1 - len(numbers)) for feature in features)
        keys.append(tuple(next(named) if token in feature_ids else token for token in ids) if spans else ids)
    paths, features_by_number = tree(keys, parent, least), list(numbers)
    done: set[Segment] = set()
    for key, (_, whole) in zip(keys, rows, strict=True):
        for segment in paths[key]:
            if whole is not None and segment not in done:
                place = slice(first := segment.start - parent.start - len(parent), first + len(segment))
                held = [features_by_number[-1 - number] for number in key[place] if number < 0]
                segment.ids, segment.media = whole.ids[place], _spans(held)
                segment.positions = None if whole.positions is None else whole.positions[:, place]
                done.add(segment)
    return [paths[key] for key in keys]


def _spans(features: Sequence[tuple[Media, int]]) -> list[MediaSpan]:
    spans: list[MediaSpan] = []
    for media, number in features:
        goes_on = spans and (spans[-1].media, spans[-1].features.stop) == (media, number)
        spans.append(MediaSpan(media, slice(spans.pop().features.start if goes_on else number, number + 1)))
    return spans


def fuse(path: Sequence[Segment]) -> Segment:
    """Encoded segments, each the parent of the next, as one. Gradients flow back to all of them."""
    if len(path) == 1:
        return path[0]
    state = {key: joined([part.state[key] for part in path]) for key in path[-1].state}
    return as_root(path, state)


def as_root(path: Sequence[Segment], state: dict[StateKey, LayerState]) -> Segment:
    """One encoded segment with the `state` of a whole path."""
    root = Segment(torch.cat([part.ids for part in path]), state=state, last_hidden=path[-1].last_hidden)
    root.next_position = path[-1].next_position
    return root


class Pack:
    """The layout of one pass. A segment's parent comes earlier in the pack, or was kept by an earlier pass.

    It reaches the layers as a forward keyword. It is a plain object because FSDP2 copies dicts and lists.
    """

    def __init__(self, segments: Sequence[Segment], device: torch.device, backend: Backend, scored: int = 0) -> None:
        """The output is read at each segment's last token, and at every token of the last `scored` segments."""
        self.segments, self.backend = segments, backend
        self.lengths = [len(segment) for segment in segments]
        self.ids = torch.cat([segment.ids for segment in segments]).to(device)[None]  # [1, T]
        positions = [segment.positions_to(len(segment)) for segment in segments]
        axes = max(map(len, positions))
        joined = torch.cat([part.expand(axes, -1) for part in positions], 1)
        self.positions = joined[:, None].squeeze(0).to(device)  # [1, T], or [axes, 1, T]
        self.bounds = list(accumulate(self.lengths, initial=0))  # each segment's start, and then the end
        ends = self.bounds[: len(segments) - scored + 1]
        self.read = torch.tensor([*(end - 1 for end in ends[1:]), *range(ends[-1], self.bounds[-1])])
        self.plans: dict[Any, Any] = {}  # masks and indices, which the first layer makes for all

    def token_indices(self) -> dict[Segment, Tensor]:
        """Return where each segment's tokens lie in the pack."""
        return dict(zip(self.segments, torch.arange(self.bounds[-1]).split(self.lengths), strict=True))

    def earlier_parents(self) -> list[Segment]:
        """Return the parents that an earlier pass encoded."""
        parents = dict.fromkeys(segment.parent for segment in self.segments)
        return [parent for parent in parents if parent is not None and parent not in self.segments]

    def share_keys_and_values(self, layer: int, keys: Tensor, values: Tensor) -> dict[Segment, KeyValues]:
        return self.share(layer, list(map(KeyValues, keys.split(self.lengths, 2), values.split(self.lengths, 2))))

    def share(self, layer: StateKey, states: Sequence[State]) -> dict[Segment, State]:
        """Note this layer's state of each segment, and return the state of every segment that they see."""
        fresh = dict(zip(self.segments, states, strict=True))
        for segment, state in fresh.items():
            if segment.keep:
                segment.state.setdefault(layer, state)  # a checkpointed layer's second run must not replace it
        earlier: dict[Segment, Any] = {
            a: a.state[layer] for segment in self.segments for a in segment.ancestors if a not in fresh
        }
        return earlier | fresh

    def close(self) -> dict[Segment, int]:
        """End the forward pass, and return where each segment starts.

        A checkpointed layer holds the pack for its second run. The pack lets go of the segments that keep state, or
        graph and state would hold each other for ever.
        """
        offsets = dict(zip(self.segments, self.bounds, strict=False))
        bare: dict[Segment | None, Segment] = {}
        for segment in self.segments:
            bare[segment] = Segment(segment.ids, bare.get(segment.parent, segment.parent))
        self.segments = list(bare.values())
        return offsets
