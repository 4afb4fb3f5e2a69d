"""The shared-prefix policy: encode prompts once, then continue responses from their state."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from orarl.algorithm.prefix_groups import MAX_SUFFIX_TOKENS, families
from orarl.errors import InputError
from orarl.models import Family
from orarl.types import Media, Prompt
from orarl.workers.model.attention import IMPLEMENTATION
from orarl.workers.model.convolution import short_convolution_forward
from orarl.workers.model.decoding import DecodeBatch
from orarl.workers.model.head import Distribution, Entropy, Head, Scores
from orarl.workers.model.indexed import indexed_attention_forward
from orarl.workers.model.packing import MediaSpan, Pack, Segment, fuse, media_tree, tree
from orarl.workers.model.recurrent import delta_net_forward
from orarl.workers.model.vision import Vision

if TYPE_CHECKING:
    from orarl.workers.backends import Backend

LEAST_SHARED = 8  # fewer common tokens are not worth a segment of their own


class Replies(NamedTuple):
    """The rows of a pass that have one prompt."""

    prompt: Prompt
    responses: Sequence[Sequence[int]]
    encoded: Segment | None = None  # the prompt's state, if an earlier pass kept it
    media: Sequence[tuple[Media, ...]] = ()  # for each response, what its feature tokens stand for
    wanted: Sequence[Sequence[int]] = ()  # for each response, 0 on the tokens whose scores may be left at 0

    def rows(self) -> Iterable[tuple[Sequence[int], tuple[Media, ...]]]:
        return zip(self.responses, self.media or [()] * len(self.responses), strict=True)


class Decoder(Protocol):
    """Rows that advance one token at a time."""

    logits: Tensor  # [B, V], for each row's next token
    twins: Sequence[Hashable]  # equal for rows of which, at the start, one can stand for all and later fork

    def feed(self, tokens: Tensor, rows: list[int] | None = None) -> None:
        """Keep only `rows`, if given, then append one token [B] to each."""

    def state(self, row: int, ids: Sequence[int], whole: bool = False) -> Segment | None:
        """What a later decoder can go on from, of a row that was fed `ids`. If `whole`, it holds its prompt too."""


class Policy(nn.Module):
    """A language model as the trainer uses it. Every use of a weight runs inside `forward`, where FSDP2 gathers it."""

    shares_prefix: bool

    def __init__(self, model: Any, backend: Backend) -> None:
        super().__init__()
        self.model, self.backend = model, backend
        self.device = torch.device("cpu")
        self.vision: Vision | None = None
        self.vocabulary: int = model.get_output_embeddings().out_features

    def forward(self, operation: Callable[[], Any]) -> Any:
        return operation()

    def score(self, work: Sequence[Replies], distribution: Distribution, entropy: Entropy = Entropy.SAMPLE) -> Scores:
        """One value per response token, [N], in the order of prompts, rows and tokens."""

        def operation() -> Scores:
            scores = self._score(work, distribution, entropy)
            return scores._replace(log_probs=scores.log_probs + self.vision.zero()) if self.vision else scores

        return self(operation)

    def _segment(self, prompt: Prompt) -> Segment:
        return self.vision.segment(prompt) if self.vision else Segment(torch.tensor(prompt.ids, dtype=torch.long))

    def _row(self, prompt: Prompt, response: Sequence[int], media: tuple[Media, ...]) -> Segment:
        """A prompt and a response as one segment, without the last token, which predicts nothing."""
        if media:
            counts = [self.vision.format.feature_count(item) for item in media] if self.vision else [-1]
            found = np.isin(response, self.vision.feature_ids if self.vision else ())
            if found.sum() != sum(counts) or found[-1]:
                raise InputError(
                    "A response's tokens do not fit its response_media. It needs a vision model, the tokens that the "
                    "model's processor writes for each item, and another token after them."
                )
        return self._segment(Prompt(np.array([*prompt.ids.tolist(), *response[:-1]]), prompt.media + media))

    def _score(self, work: Sequence[Replies], distribution: Distribution, entropy: Entropy) -> Scores:
        raise NotImplementedError


def _tokens(work: Sequence[Replies]) -> list[int]:
    return [token for replies in work for response in replies.responses for token in response]


def _wanted(work: Sequence[Replies]) -> list[int]:
    masks = (replies.wanted or [[1] * len(response) for response in replies.responses] for replies in work)
    return [flag for own in masks for mask in own for flag in mask]


def _in_order(paths: Iterable[Sequence[Segment]]) -> list[Segment]:
    return list(dict.fromkeys(segment for path in paths for segment in path))


def _use_tree_layers(decoder: nn.Module, family: Family) -> bool:
    """Put in our forward pass for each layer that mixes tokens outside plain attention. Say whether there are any."""
    forwards: dict[str | None, Callable[..., Any]] = {
        family.recurrent_layer: delta_net_forward,
        family.convolution_layer: short_convolution_forward,
        family.indexed_layer: indexed_attention_forward,
    }
    layers = [module for module in decoder.modules() if type(module).__name__ in forwards]
    for layer in layers:
        layer.forward = partial(forwards[type(layer).__name__], layer)
    return bool(layers)


class SharedPrefixPolicy(Policy):
    """Lays rows out as a tree, in which what they open with in common is computed once."""

    shares_prefix = True

    def __init__(self, model: Any, backend: Backend, family: Family) -> None:
        super().__init__(model, backend)
        model.get_decoder().config._attn_implementation = IMPLEMENTATION  # a vision tower keeps its own
        self.head = Head(model.get_output_embeddings(), family.logit_softcap(model.config))
        self.recurrent = _use_tree_layers(model.get_decoder(), family)

    def encode(self, prompts: Sequence[Prompt]) -> list[Segment]:
        """Each prompt's state, from one pass. With gradients on, it keeps its graph."""
        paths = self._paths(prompts)
        self.extend(_in_order(paths))
        return [fuse(path) for path in paths]

    def extend(self, segments: Sequence[Segment]) -> None:
        """Fill in the state of segments whose parents have theirs, or come before them."""
        for segment in segments:
            segment.keep = True
        self(lambda: self._run(segments)[1])

    def continuation(self, whole: Prompt, parent: Segment) -> Segment:
        """What follows `parent`, which holds the start of `whole`."""
        row, done = self._segment(whole), parent.start + len(parent)
        media: list[MediaSpan] = []
        features = int(np.isin(whole.ids[done:], self.vision.feature_ids).sum()) if self.vision and row.media else 0
        while features > 0:
            media.insert(0, row.media[-1 - len(media)])
            features -= media[0].features.stop
        positions = row.positions[:, done:] if media and row.positions is not None else None
        return Segment(row.ids[done:], parent, media=media, positions=positions)

    def decoder(self, starts: Sequence[Segment], new_tokens: int, spent: Collection[Segment] = ()) -> Decoder:
        """One row for each entry of `starts`; repeated entries share their state. Those in `spent` give theirs up."""
        return _SharedDecoder(self, DecodeBatch(starts, self.device, self.backend, new_tokens, spent))

    def _paths(self, prompts: Sequence[Prompt]) -> list[list[Segment]]:
        """The segments of each prompt. What several open with, such as a document, is one segment."""
        paths: dict[Prompt, list[Segment]] = {}
        alike: dict[int, dict[Prompt, tuple[int, ...]]] = {}  # plain prompts, by their rough length
        for members, stem in families(prompts):
            longest = max(prompt.length for prompt in members)
            if not members[0].media and longest <= MAX_SUFFIX_TOKENS:
                alike.setdefault(longest.bit_length() // 2, {}).update({p: tuple(p.tokens.tolist()) for p in members})
            elif not stem:
                paths[members[0]] = [self._segment(members[0])]
            else:
                whole = self._segment(members[0])
                root = Segment(whole.ids[:stem], media=whole.media)
                root.positions = None if whole.positions is None else whole.positions[:, :stem]
                rests = {prompt: tuple(prompt.ids[stem:].tolist()) for prompt in members}
                branches = tree(rests.values(), root, LEAST_SHARED)
                paths |= {prompt: [root, *branches[rest]] for prompt, rest in rests.items()}
        for rows in alike.values():
            # A continuation needs masks, so the opening must be a fair share of the whole.
            branches = tree(rows.values(), None, max(LEAST_SHARED, max(map(len, rows.values())) // 16))
            paths |= {prompt: branches[row] for prompt, row in rows.items()}
        return [paths[prompt] for prompt in prompts]

    def _response_paths(self, replies: Replies, prompt: Segment) -> list[list[Segment]]:
        """The segments of each response that has tokens. Its last token predicts nothing, and is left out."""
        rows = [
            (tuple(ids[:-1]), self._with_media(replies.prompt, ids, media)) for ids, media in replies.rows() if len(ids)
        ]
        least = LEAST_SHARED if self.backend.bundles_responses else sys.maxsize  # equal ones are still computed once
        return media_tree(rows, prompt, self.vision.feature_ids if self.vision else (), least)

    def _with_media(self, prompt: Prompt, response: Sequence[int], media: tuple[Media, ...]) -> Segment | None:
        if not media:
            return None
        row = self._row(prompt, response, media)
        positions = None if row.positions is None else row.positions[:, prompt.length :]
        return Segment(row.ids[prompt.length :], media=row.media[len(prompt.media) :], positions=positions)

    def _score(self, work: Sequence[Replies], distribution: Distribution, entropy: Entropy) -> Scores:
        fresh = self._paths([replies.prompt for replies in work if replies.encoded is None])
        segments, ends = _in_order(fresh), (path[-1] for path in fresh)
        unscored = len(segments)
        rows: list[tuple[Segment, list[Segment]]] = []
        for replies in work:
            prompt = next(ends) if replies.encoded is None else replies.encoded
            paths = self._response_paths(replies, prompt)
            segments += _in_order(sorted(paths, key=lambda path: [segment.ids.tolist() for segment in path]))
            rows += [(prompt, path) for path in paths]

        offsets, hidden = self._run(segments, len(segments) - unscored) if segments else ({}, None)
        kept = [replies.encoded for replies in work if replies.encoded is not None]
        last = {prompt: sum(map(len, segments)) + number for number, prompt in enumerate(kept)}
        last |= {segment: offset + len(segment) - 1 for segment, offset in offsets.items()}
        table = torch.cat(([] if hidden is None else [hidden]) + [prompt.tensors()[0][None] for prompt in kept])
        index = []
        for prompt, path in rows:
            index += [last[prompt], *(at for segment in path for at in range(offsets[segment], last[segment] + 1))]
        # The head too runs once for rows that agree on a position and on the token that follows it.
        places: dict[tuple[int, int], int] = {}
        pairs = zip(zip(index, _tokens(work), strict=True), _wanted(work), strict=True)
        order = [1 + places.setdefault(pair, len(places)) if wanted else 0 for pair, wanted in pairs]
        positions, targets = torch.tensor(list(places), dtype=torch.long).view(-1, 2).to(self.device).T
        scores = self.backend.score_tokens(self.head, table.index_select(0, positions), targets, distribution, entropy)
        spread = torch.tensor(order, dtype=torch.long, device=self.device)
        return Scores(*(F.pad(values, (1, 0)).index_select(0, spread) for values in scores))

    def _run(self, segments: Sequence[Segment], scored: int = 0) -> tuple[dict[Segment, int], Tensor]:
        """Where each segment starts, and the final hidden states [T, H], which hold only where the pack reads them."""
        pack = Pack(segments, self.device, self.backend, scored)
        hidden = self._hidden(pack.ids, pack.positions, pack)
        offsets = pack.close()
        for segment in segments:
            if segment.keep:
                segment.last_hidden = hidden[offsets[segment] + len(segment) - 1].clone()
        return offsets, hidden

    def _hidden(self, ids: Tensor, positions: Tensor, layout: Pack | DecodeBatch) -> Tensor:  # [T, H]
        inputs: dict[str, Any] = {"input_ids": ids}
        if self.vision and isinstance(layout, Pack):
            inputs = self.vision.inputs(ids, zip(layout.bounds, layout.segments, strict=False))
        output = self.model.get_decoder()(**inputs, position_ids=positions, use_cache=False, layout=layout)
        return output.last_hidden_state[0]


class _SharedDecoder:
    def __init__(self, policy: SharedPrefixPolicy, batch: DecodeBatch) -> None:
        self.policy, self.batch, starts = policy, batch, batch.starts
        self.head = policy.head
        self.one_pass = policy.backend.decoding(policy.model.get_decoder(), self.head.layer)
        self.twins: Sequence[Hashable] = list(zip(self.batch.lanes, starts, strict=True))
        number = {start: n for n, start in enumerate(dict.fromkeys(starts))}
        last = torch.stack([start.tensors()[0] for start in number])
        self.logits = policy(lambda: self.head(last))[[number[start] for start in starts]]

    def state(self, row: int, ids: Sequence[int], whole: bool = False) -> Segment:
        return self.batch.segment(row, ids, whole)

    def feed(self, tokens: Tensor, rows: list[int] | None = None) -> None:
        if rows is not None:
            self.batch.keep(rows)
        self.logits = self.policy(lambda: self._next(tokens))

    @torch.inference_mode()  # a decode step is thousands of small operations, and this makes each cheaper
    def _next(self, tokens: Tensor) -> Tensor:
        with self.one_pass(len(tokens)):
            return self.head(self.policy._hidden(tokens[None], self.batch.advance(), self.batch))
