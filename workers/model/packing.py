"""Pack rows that share prefixes into one sequence, with no padding and no token computed twice.

The rows of a micro-batch form a prefix tree, whose nodes are `Segment`s. Take one prompt and three responses, of which
two start alike. (Real responses must share more than two tokens for that to pay.)

    row 1   p0 p1 p2 | a0 a1 x0                       [p0 p1 p2]
    row 2   p0 p1 p2 | a0 a1 y0 y1                     /       \\
    row 3   p0 p1 p2 | b0                         [a0 a1]      [b0]
                                                   /    \\
                                                 [x0]  [y0 y1]

A `Pack` lays the segments end to end, each after its parent. The model sees one sequence of 9 tokens, where a padded
batch would have 3 x 7:

    token      p0 p1 p2 | a0 a1 | x0 | y0 y1 | b0
    index       0  1  2 |  3  4 |  5 |  6  7 |  8
    position    0  1  2 |  3  4 |  5 |  5  6 |  3

A token's position id is the one that it has in its own row. It attends to its segment's ancestors and to the earlier
tokens of its segment, so y0 sees p0 p1 p2 a0 a1, and not x0. Each token thus gets the hidden state that it would get
in a row of its own, and autograd sums the gradients of all rows into the tokens that they share.

A parent need not be in the same pack. A segment with `keeps_state` stores what each layer needs to continue from it,
which for attention is its KV cache. Generation and the update both continue from prompts that were prefilled so.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from orarl.algorithm.prefix_groups import common_prefix_length
from orarl.types import Media
from orarl.workers.model.transfer import to_device

if TYPE_CHECKING:
    from orarl.workers.backends import Backend


class KeyValues(NamedTuple):
    """An attention layer's KV cache for the tokens of one segment."""

    keys: Tensor  # [1, kv heads, tokens, D]
    values: Tensor


class IndexerKeys(NamedTuple):
    """What the indexer of a sparse attention layer caches for the tokens of one segment."""

    keys: Tensor  # [1, 1, tokens, D]


class RecurrentState(NamedTuple):
    """A summary of all tokens up to a segment's end: linear attention's state, or a convolution's last inputs."""

    value: Tensor  # [1, ...]


LayerState = KeyValues | IndexerKeys | RecurrentState
StateKey = int | tuple[int, str]  # a layer's index, with a name for each further state of that layer
TokenIds = tuple[int, ...]

State = TypeVar("State", bound=LayerState)
Value = TypeVar("Value")


def join_states(states: Sequence[State]) -> State:
    """Return one layer's state for a whole path, from the states of the path's segments in order."""
    last = states[-1]
    if len(states) == 1 or isinstance(last, RecurrentState):
        return last
    state_type: Any = type(last)
    joined = [torch.cat(parts, dim=2) for parts in zip(*states, strict=True)]
    return state_type._make(joined)


def map_state(function: Callable[[Tensor], Tensor], state: State) -> State:
    """Return a state of the same type, with `function` applied to each of its tensors."""
    state_type: Any = type(state)
    return state_type._make(function(tensor) for tensor in state)


class MediaSpan(NamedTuple):
    """The features of an image or a video that replace a segment's placeholder tokens."""

    media: Media
    features: slice  # all of them, unless the segment starts or ends inside the item


@dataclass(eq=False)
class Segment:
    """A node of the prefix tree: a prompt, a response, or a part of either. Segments compare by identity."""

    ids: Tensor  # [tokens]
    parent: Segment | None = None
    keeps_state: bool = False  # whether a forward pass fills in the next two, so that later ones can continue from it
    state: dict[StateKey, LayerState] = field(default_factory=dict)
    last_hidden: Tensor | None = None  # [H], the model's output at the last token, which predicts the next one
    media: Sequence[MediaSpan] = ()  # in order
    positions: Tensor | None = None  # [axes, tokens], for multimodal RoPE; None counts on from the parent

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def ancestors(self) -> list[Segment]:
        """The segments before this one in its rows, from the root down."""
        return [] if self.parent is None else self.parent.path

    @property
    def path(self) -> list[Segment]:
        """The ancestors, and then this segment."""
        return [*self.ancestors, self]

    @property
    def start(self) -> int:
        """The number of tokens before this segment in its rows."""
        return count_tokens(self.ancestors)

    @property
    def end(self) -> int:
        """The number of tokens in its rows up to this segment's end."""
        return self.start + len(self)

    @property
    def first_position(self) -> int:
        """The position id at which the parent left off. After media, it differs from `start`."""
        return 0 if self.parent is None else self.parent.next_position

    @cached_property
    def next_position(self) -> int:
        """The position id of a token that follows, on every axis: one more than the largest so far."""
        if self.positions is None:
            return self.first_position + len(self)
        return int(self.positions.max()) + 1

    def position_ids(self, length: int) -> Tensor:  # [axes, length]
        """Return the position ids of this segment's tokens, and of text that follows them, up to `length` in all."""
        if self.positions is None:
            return torch.arange(length)[None] + self.first_position
        following = torch.arange(length - len(self)) + self.next_position
        return torch.cat([self.positions, following.expand(len(self.positions), -1)], dim=1)

    def slice_positions(self, tokens: slice) -> Tensor | None:
        """Return `positions` for a segment that is made of these tokens of this one."""
        return None if self.positions is None else self.positions[:, tokens]

    def tensors(self) -> list[Tensor]:
        """List every tensor that a continuation of this prefilled segment reads, in a fixed order."""
        assert self.last_hidden is not None
        tensors = [self.last_hidden]
        for state in self.state.values():
            tensors.extend(state)
        return tensors

    def detached(self) -> Segment:
        """Return a copy of this prefilled segment whose `tensors()` are autograd leaves, and so collect gradients.

        `orarl.workers.prefills` explains how the update uses it.
        """
        assert self.last_hidden is not None
        state = {key: map_state(_as_leaf, layer_state) for key, layer_state in self.state.items()}
        copy = replace(self, keeps_state=False, state=state, last_hidden=_as_leaf(self.last_hidden))
        copy.next_position = self.next_position
        return copy


def _as_leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)


def count_tokens(segments: Iterable[Segment]) -> int:
    """Return the total length of the segments."""
    return sum(map(len, segments))


def distinct_segments(paths: Iterable[Sequence[Segment]]) -> list[Segment]:
    """List each segment of the paths once, in order of first appearance, and so every parent before its children."""
    return list(dict.fromkeys(segment for path in paths for segment in path))


def merge_path(path: Sequence[Segment]) -> Segment:
    """Merge a path of prefilled segments into one. Gradients flow back to all of them."""
    if len(path) == 1:
        return path[0]
    state = {}
    for key in path[-1].state:
        state[key] = join_states([segment.state[key] for segment in path])
    return make_root(path, state)


def make_root(path: Sequence[Segment], state: dict[StateKey, LayerState]) -> Segment:
    """Return a segment without a parent that has the tokens of a whole path, and `state` for all of them."""
    ids = torch.cat([segment.ids for segment in path])
    root = Segment(ids, state=state, last_hidden=path[-1].last_hidden)
    root.next_position = path[-1].next_position
    return root


def build_tree(
    rows: Iterable[TokenIds], parent: Segment | None, min_shared: int, start: int = 0
) -> dict[TokenIds, list[Segment]]:
    """Build the prefix tree of `rows` under `parent`, and map each distinct row to its path of new segments.

    Rows share a segment only if they agree on its first `min_shared` tokens, or are equal. With `min_shared=2`:

        (1, 2, 3, 4)  ->  [1 2], [3 4]
        (1, 2, 5)     ->  [1 2], [5]       the same [1 2]
        (1, 9)        ->  [1 9]            one token in common is too few

    `start` is for the recursion. It counts the tokens of each row that the segments above have already covered.
    """
    paths: dict[TokenIds, list[Segment]] = {row: [] for row in sorted(rows)}
    branches = defaultdict(list)
    for row in paths:
        if len(row) > start:
            next_tokens = row[start : start + min_shared]
            branches[next_tokens].append(row)

    for branch in branches.values():
        end = common_prefix_length(branch)
        segment = Segment(torch.tensor(branch[0][start:end]), parent)
        for row, descendants in build_tree(branch, segment, min_shared, start=end).items():
            paths[row] = [segment, *descendants]
    return paths


class ResponseInput(NamedTuple):
    """The tokens of a response that are fed to the model."""

    ids: TokenIds
    with_media: Segment | None = None  # if it has media: the same tokens with their spans and position ids


class _Feature(NamedTuple):
    """One feature vector of an image or a video, which replaces one placeholder token."""

    media: Media
    offset: int


def build_response_tree(
    responses: Sequence[ResponseInput], prompt: Segment, placeholder_ids: Sequence[int], min_shared: int
) -> list[list[Segment]]:
    """Build the prefix tree of a prompt's responses, and return each response's path below the prompt.

    A response may hold images that a tool returned. Two different images have the same placeholder tokens, and must not
    be merged. So the tree is built on keys in which each placeholder is a negative id that names its feature:

        tokens   7 <image> <image> 8       key with a cat   7 -1 -2 8       key with a dog   7 -3 -4 8

    The segments then get their real tokens back, with the media and the position ids that go with them.
    """
    feature_ids: dict[_Feature, int] = {}
    keys = [_content_key(response, placeholder_ids, feature_ids) for response in responses]
    paths = build_tree(keys, prompt, min_shared)

    feature_of = {feature_id: feature for feature, feature_id in feature_ids.items()}
    restored: set[Segment] = set()
    for key, response in zip(keys, responses, strict=True):
        if response.with_media is None:
            continue
        for segment in paths[key]:
            if segment in restored:
                continue
            tokens = slice(segment.start - prompt.end, segment.end - prompt.end)
            segment.ids = response.with_media.ids[tokens]
            segment.media = _merge_into_spans([feature_of[token] for token in key[tokens] if token < 0])
            segment.positions = response.with_media.slice_positions(tokens)
            restored.add(segment)
    return [paths[key] for key in keys]


def _content_key(response: ResponseInput, placeholder_ids: Sequence[int], feature_ids: dict[_Feature, int]) -> TokenIds:
    """Replace each placeholder of a response by the negative id of its feature. New features join `feature_ids`."""
    if response.with_media is None or not response.with_media.media:
        return response.ids
    replacements = []
    for span in response.with_media.media:
        for offset in range(span.features.start, span.features.stop):
            unused_id = -1 - len(feature_ids)
            replacements.append(feature_ids.setdefault(_Feature(span.media, offset), unused_id))
    remaining = iter(replacements)
    return tuple(next(remaining) if token in placeholder_ids else token for token in response.ids)


def _merge_into_spans(features: Sequence[_Feature]) -> list[MediaSpan]:
    """Merge consecutive features of one item into one span."""
    spans: list[MediaSpan] = []
    for media, offset in features:
        start = offset
        if spans and spans[-1].media == media and spans[-1].features.stop == offset:
            start = spans.pop().features.start
        spans.append(MediaSpan(media, slice(start, offset + 1)))
    return spans


class Pack:
    """The layout of one forward pass over a prefix tree.

    Each segment's parent comes earlier in the pack, or was prefilled by an earlier forward pass. The pack reaches the
    layers as the keyword `layout`. It is a plain object because FSDP2 copies any dict or list that a layer is given.
    """

    def __init__(self, segments: Sequence[Segment], device: torch.device, backend: Backend, n_scored: int = 0) -> None:
        """Lay out `segments`, of which the last `n_scored` belong to responses, and the others to prompts."""
        self.segments = segments
        self.backend = backend
        self.lengths = [len(segment) for segment in segments]
        self.bounds = list(accumulate(self.lengths, initial=0))  # where each segment starts, and then T
        self.ids = to_device(torch.cat([segment.ids for segment in segments]), device)[None]  # [1, T]
        self.positions = to_device(_join_position_ids(segments), device)  # [1, T], or [axes, 1, T]

        # The tokens whose output is read: the last one of each prompt segment, and all those of the responses.
        n_unscored = len(segments) - n_scored
        prompt_ends = [end - 1 for end in self.bounds[1 : n_unscored + 1]]
        response_tokens = range(self.bounds[n_unscored], self.bounds[-1])
        self.output_indices = torch.tensor([*prompt_ends, *response_tokens])

        self._cache: dict[Hashable, Any] = {}

    def cached(self, key: Hashable, compute: Callable[[], Value]) -> Value:
        """Return `compute()`, which runs only for the first layer that asks. All layers share masks and indices so."""
        if key not in self._cache:
            self._cache[key] = compute()
        return self._cache[key]

    def offsets(self) -> dict[Segment, int]:
        """Map each segment to the index in the pack of its first token."""
        return dict(zip(self.segments, self.bounds[:-1], strict=True))

    def token_indices(self) -> dict[Segment, Tensor]:
        """Map each segment to the indices in the pack of all its tokens."""
        indices = torch.arange(self.bounds[-1]).split(self.lengths)
        return dict(zip(self.segments, indices, strict=True))

    def prefilled_parents(self) -> list[Segment]:
        """List the parents that are not in this pack, because an earlier forward pass prefilled them."""
        parents = dict.fromkeys(segment.parent for segment in self.segments)
        return [parent for parent in parents if parent is not None and parent not in self.segments]

    def record_states(self, key: StateKey, states: Sequence[State]) -> dict[Segment, State]:
        """Take one layer's state for each segment of the pack, and store it in those that keep their state.

        Returns that layer's state for all segments that the pack sees, including the prefilled ancestors.
        """
        visible: dict[Segment, Any] = dict(zip(self.segments, states, strict=True))
        for segment in self.segments:
            if segment.keeps_state:
                # Under gradient checkpointing a layer runs twice, and the second run must not replace the state.
                segment.state.setdefault(key, visible[segment])
            for ancestor in segment.ancestors:
                if ancestor not in visible:
                    visible[ancestor] = ancestor.state[key]
        return visible

    def record_keys_and_values(self, layer: int, keys: Tensor, values: Tensor) -> dict[Segment, KeyValues]:
        """Call `record_states` with a layer's keys and values for the whole pack, each [1, kv heads, T, D]."""
        keys_by_segment = keys.split(self.lengths, dim=2)
        values_by_segment = values.split(self.lengths, dim=2)
        return self.record_states(layer, list(map(KeyValues, keys_by_segment, values_by_segment)))

    def release_segments(self) -> None:
        """Replace the segments by copies without state. Call this when the forward pass has ended.

        A checkpointed layer holds the pack for its second run, so the graph holds the pack. A segment's state holds
        the graph. If the pack still held the segments, that cycle would run through autograd, where Python's garbage
        collector cannot see it, and a prefill that gets no backward pass would never be freed.
        """
        copies: dict[Segment | None, Segment] = {}
        for segment in self.segments:
            parent = copies.get(segment.parent, segment.parent)  # a prefilled parent stays, as its state is read again
            copies[segment] = Segment(segment.ids, parent)
        self.segments = list(copies.values())


def _join_position_ids(segments: Sequence[Segment]) -> Tensor:  # [1, T], or [axes, 1, T] for multimodal RoPE
    parts = [segment.position_ids(len(segment)) for segment in segments]
    axes = max(len(part) for part in parts)
    joined = torch.cat([part.expand(axes, -1) for part in parts], dim=1)
    return joined if axes == 1 else joined[:, None]
