"""The policy: a transformers model that scores responses and generates them.

`SharedPrefixPolicy` is the fast path. It scores a micro-batch in three steps:

1. Build the prefix tree of its prompts and responses (`packing`).
2. Run the decoder once over the packed tree, with our attention (`attention`).
3. Run the LM head on just the hidden states that predict a response token (`head`).

`padded.PaddedPolicy` gives the same values and gradients for any model, by computing each row in full.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from orarl.algorithm.prefix_groups import MAX_SUFFIX_TOKENS, PrefixGroup, find_prefix_groups
from orarl.errors import InputError
from orarl.models import Family
from orarl.types import Media, Prompt
from orarl.workers.model.attention import IMPLEMENTATION
from orarl.workers.model.convolution import short_convolution_forward
from orarl.workers.model.decoders import GRAPH_WIDTH_STEP, Capture, Decoder, EagerDecoder, GraphDecoder
from orarl.workers.model.decoding import DecodeBatch
from orarl.workers.model.head import Distribution, Entropy, Head, Scores
from orarl.workers.model.indexed import indexed_attention_forward
from orarl.workers.model.packing import (
    MediaSpan,
    Pack,
    ResponseInput,
    Segment,
    build_response_tree,
    build_tree,
    count_tokens,
    distinct_segments,
    merge_path,
)
from orarl.workers.model.recurrent import delta_net_forward
from orarl.workers.model.transfer import indices_on
from orarl.workers.model.vision import Vision

if TYPE_CHECKING:
    from orarl.workers.backends.reference import Backend, StepContext

MIN_SHARED_TOKENS = 8  # a shorter common prefix does not pay for a segment of its own
MIN_SHARED_DIVISOR = 16  # nor, for prompts, does one below 1/16 of their length, as what follows it needs masks


class ResponseGroup(NamedTuple):
    """A prompt, and its responses in a micro-batch."""

    prompt: Prompt
    responses: Sequence[Sequence[int]]
    prefill: Segment | None = None  # the prompt's state, if an earlier forward pass kept it
    media: Sequence[tuple[Media, ...]] = ()  # for each response, what its placeholder tokens stand for
    score_masks: Sequence[Sequence[int]] = ()  # for each response, 0 on the tokens whose scores may be left at 0

    def responses_with_media(self) -> Iterable[tuple[Sequence[int], tuple[Media, ...]]]:
        """Pair each response with its media."""
        media = self.media or [()] * len(self.responses)
        return zip(self.responses, media, strict=True)


class Policy(nn.Module):
    """A language model as the trainer uses it."""

    shares_prefix: bool
    recurrent = False  # whether a decoded row has a state that cannot be cut back to an earlier token

    def __init__(self, model: Any, backend: Backend) -> None:
        super().__init__()
        self.model = model
        self.backend = backend
        self.device = torch.device("cpu")
        self.vision: Vision | None = None
        self.vocabulary: int = model.get_output_embeddings().out_features

    def forward(self, operation: Callable[[], Any]) -> Any:
        """Run `operation`. Every use of a weight goes through `policy(operation)`, where FSDP2's hooks gather it."""
        return operation()

    def score(
        self, groups: Sequence[ResponseGroup], distribution: Distribution, entropy: Entropy = Entropy.SAMPLE
    ) -> Scores:
        """Score every response token. Each result is flat, [N], in the order of groups, responses and tokens."""

        def operation() -> Scores:
            scores = self._score(groups, distribution, entropy)
            if self.vision is None:
                return scores
            return scores._replace(log_probs=scores.log_probs + self.vision.zero_with_gradient())

        return self(operation)

    def _score(self, groups: Sequence[ResponseGroup], distribution: Distribution, entropy: Entropy) -> Scores:
        raise NotImplementedError

    def _prompt_segment(self, prompt: Prompt) -> Segment:
        """Return a whole prompt as one segment."""
        if self.vision is None:
            return Segment(torch.tensor(prompt.ids, dtype=torch.long))
        return self.vision.make_segment(prompt)

    def _row_segment(self, prompt: Prompt, response: Sequence[int], media: tuple[Media, ...]) -> Segment:
        """Return a prompt and a response as one segment, without the last token, which predicts nothing."""
        if media and not self._fits_media(response, media):
            raise InputError(
                "A response's tokens do not fit its response_media. It needs a vision model, the tokens that the "
                "model's processor writes for each item, and another token after them."
            )
        ids = np.array([*prompt.ids.tolist(), *response[:-1]])
        return self._prompt_segment(Prompt(ids, prompt.media + media))

    def _fits_media(self, response: Sequence[int], media: tuple[Media, ...]) -> bool:
        """Return whether a response has one placeholder for each feature of its media, and does not end in one."""
        if self.vision is None:
            return False
        is_placeholder = np.isin(response, self.vision.feature_ids)
        n_features = sum(self.vision.format.feature_count(item) for item in media)
        return is_placeholder.sum() == n_features and not is_placeholder[-1]


class _RowPath(NamedTuple):
    """Where one response lies in the prefix tree."""

    prompt_end: Segment  # the last segment of its prompt, whose last token predicts the response's first
    response: list[Segment]


class SharedPrefixPolicy(Policy):
    """A policy that packs rows into a prefix tree, and so computes each shared prefix once."""

    shares_prefix = True

    def __init__(self, model: Any, backend: Backend, family: Family) -> None:
        super().__init__(model, backend)
        decoder = model.get_decoder()
        decoder.config._attn_implementation = IMPLEMENTATION  # only the decoder's: a vision tower keeps its own
        self.head = Head(model.get_output_embeddings(), family.logit_softcap(model.config))
        self.recurrent = _replace_token_mixers(decoder, family)

    # Scoring

    def _score(self, groups: Sequence[ResponseGroup], distribution: Distribution, entropy: Entropy) -> Scores:
        # Build the tree. A prompt that was prefilled is not packed again: its responses hang from its kept state.
        prompt_paths = self._build_prompt_paths([group.prompt for group in groups if group.prefill is None])
        prompt_ends = (path[-1] for path in prompt_paths)
        response_segments: list[Segment] = []
        rows: list[_RowPath] = []
        for group in groups:
            prompt_end = next(prompt_ends) if group.prefill is None else group.prefill
            paths = self._build_response_paths(group, prompt_end)
            # Sorted by their tokens, the segments of a subtree are adjacent, and so can share an attention call.
            response_segments += distinct_segments(sorted(paths, key=_path_tokens))
            rows += [_RowPath(prompt_end, path) for path in paths]

        segments = distinct_segments(prompt_paths) + response_segments
        prefills = [group.prefill for group in groups if group.prefill is not None]
        hidden, offsets = self._compute_hidden_states(segments, len(response_segments), prefills)
        predictors = _find_predictors(rows, offsets)
        return self._run_head(groups, hidden, predictors, distribution, entropy)

    def _build_prompt_paths(self, prompts: Sequence[Prompt]) -> list[list[Segment]]:
        """Return each prompt's path in a tree where a common opening, such as a document, is one segment."""
        paths: dict[Prompt, list[Segment]] = {}
        text_prompts_by_size: dict[int, list[Prompt]] = {}
        for group in find_prefix_groups(prompts):
            first = group.prompts[0]
            longest = max(prompt.length for prompt in group.prompts)
            if not first.media and longest <= MAX_SUFFIX_TOKENS:
                # These may share a system prompt across prefix groups. A size class spans a factor of 4 in length.
                size_class = longest.bit_length() // 2
                text_prompts_by_size.setdefault(size_class, []).extend(group.prompts)
            elif len(group.prompts) == 1:
                paths[first] = [self._prompt_segment(first)]
            else:
                paths |= self._build_prefix_group_paths(group)
        for text_prompts in text_prompts_by_size.values():
            paths |= _build_text_paths(text_prompts)
        return [paths[prompt] for prompt in prompts]

    def _build_prefix_group_paths(self, group: PrefixGroup) -> dict[Prompt, list[Segment]]:
        """Make the group's shared prefix, which holds all its media, the root of a tree of what follows it."""
        first = self._prompt_segment(group.prompts[0])
        prefix = slice(0, group.prefix_length)
        root = Segment(first.ids[prefix], media=first.media, positions=first.slice_positions(prefix))
        suffixes = {prompt: tuple(prompt.ids[prefix.stop :].tolist()) for prompt in group.prompts}
        suffix_paths = build_tree(suffixes.values(), root, MIN_SHARED_TOKENS)
        return {prompt: [root, *suffix_paths[suffix]] for prompt, suffix in suffixes.items()}

    def _build_response_paths(self, group: ResponseGroup, prompt_end: Segment) -> list[list[Segment]]:
        """Return the path below `prompt_end` of each response that has any tokens."""
        inputs = [
            self._response_input(group.prompt, response, media)
            for response, media in group.responses_with_media()
            if len(response)
        ]
        placeholder_ids = () if self.vision is None else self.vision.feature_ids
        # Where a backend does not bundle, more segments mean more calls, so only equal responses are merged.
        min_shared = MIN_SHARED_TOKENS if self.backend.bundles_responses else sys.maxsize
        return build_response_tree(inputs, prompt_end, placeholder_ids, min_shared)

    def _response_input(self, prompt: Prompt, response: Sequence[int], media: tuple[Media, ...]) -> ResponseInput:
        ids = tuple(response[:-1])  # the last token predicts nothing
        if not media:
            return ResponseInput(ids)
        # The position ids of media depend on all that precedes them, so they are cut from the whole row's.
        row = self._row_segment(prompt, response, media)
        after_prompt = slice(prompt.length, None)
        with_media = Segment(
            row.ids[after_prompt],
            media=row.media[len(prompt.media) :],
            positions=row.slice_positions(after_prompt),
        )
        return ResponseInput(ids, with_media)

    def _compute_hidden_states(
        self, segments: Sequence[Segment], n_scored: int, prefills: Sequence[Segment]
    ) -> tuple[Tensor, dict[Segment, int]]:
        """Return the hidden states of the packed segments, followed by the last one of each prefill.

        Also returns each segment's offset: its token i is at `offset + i`. Of a prefill, only the last token is there.
        """
        parts = []
        offsets: dict[Segment, int] = {}
        if segments:  # there are none if every prompt was prefilled, and every response is a single token
            packed_hidden, offsets = self._run_pack(segments, n_scored)
            parts.append(packed_hidden)
        for index, prefill in enumerate(prefills, start=count_tokens(segments)):
            assert prefill.last_hidden is not None
            parts.append(prefill.last_hidden[None])
            offsets[prefill] = index - (len(prefill) - 1)
        return torch.cat(parts), offsets

    def _run_pack(self, segments: Sequence[Segment], n_scored: int = 0) -> tuple[Tensor, dict[Segment, int]]:
        """Run the decoder over the segments. Return the final hidden states [T, H], and each segment's offset in them.

        The hidden states are valid only at `Pack.output_indices`, as a backend may skip the rest in the last layer.
        """
        pack = Pack(segments, self.device, self.backend, n_scored)
        offsets = pack.offsets()
        hidden = self._run_decoder(pack.ids, pack.positions, pack)
        pack.release_segments()
        for segment in segments:
            if segment.keeps_state:
                last_token = offsets[segment] + len(segment) - 1
                segment.last_hidden = hidden[last_token].clone()  # a view would keep all of `hidden` alive
        return hidden, offsets

    def _run_decoder(self, ids: Tensor, positions: Tensor, layout: Pack | DecodeBatch) -> Tensor:  # [T, H]
        inputs: dict[str, Any] = {"input_ids": ids}
        if self.vision is not None and isinstance(layout, Pack):
            inputs = self.vision.decoder_inputs(ids, layout.offsets().items())
        output = self.model.get_decoder()(**inputs, position_ids=positions, use_cache=False, layout=layout)
        return output.last_hidden_state[0]

    def _run_head(
        self,
        groups: Sequence[ResponseGroup],
        hidden: Tensor,
        predictors: Sequence[int],  # for each response token, the row of `hidden` that predicts it
        distribution: Distribution,
        entropy: Entropy,
    ) -> Scores:
        """Score each distinct pair of a hidden state and a target token once, and copy the result to all its tokens."""
        # Index 0 stands for a score of 0, which the tokens get that need none. The pairs count from 1.
        pair_indices: dict[tuple[int, int], int] = {}
        index_of_token = []
        for predictor, token, is_scored in zip(predictors, response_tokens(groups), _score_mask(groups), strict=True):
            if is_scored:
                index_of_token.append(pair_indices.setdefault((predictor, token), len(pair_indices) + 1))
            else:
                index_of_token.append(0)

        pairs = indices_on(list(pair_indices), self.device).view(-1, 2)
        hidden_rows, targets = pairs.unbind(dim=1)
        scores = self.backend.score_tokens(
            self.head, hidden.index_select(0, hidden_rows), targets, distribution, entropy
        )
        indices = indices_on(index_of_token, self.device)
        return scores.map(lambda values: F.pad(values, (1, 0)).index_select(0, indices))

    # Generation

    def encode(self, prompts: Sequence[Prompt]) -> list[Segment]:
        """Prefill the prompts in one forward pass, and return each as one segment that holds its KV cache.

        With gradients enabled, the segments keep their autograd graph, and can also serve the update.
        """
        return [merge_path(leaf.path) for leaf in self.encode_as_tree(prompts)]

    def encode_as_tree(self, prompts: Sequence[Prompt]) -> list[Segment]:
        """Prefill the prompts, and return the last segment of each. A shared prefix's KV cache stays one copy."""
        paths = self._build_prompt_paths(prompts)
        self.extend(distinct_segments(paths))
        return [path[-1] for path in paths]

    def extend(self, segments: Sequence[Segment]) -> None:
        """Prefill segments in place. Each one's parent is already prefilled, or comes before it in the list."""
        for segment in segments:
            segment.keeps_state = True

        def operation() -> Tensor:
            hidden, _ = self._run_pack(segments)
            return hidden  # FSDP2 attaches its backward hooks to what `forward` returns

        self(operation)

    def continuation(self, whole: Prompt, parent: Segment) -> Segment:
        """Return a child of `parent` with the rest of a row, such as a tool's result. `parent` ends a prefix of it."""
        row = self._prompt_segment(whole)
        rest = slice(parent.end, None)

        # The rest has the row's last media, as many as it has placeholders for.
        media: list[MediaSpan] = []
        if self.vision is not None and row.media:
            n_placeholders = int(np.isin(whole.ids[rest], self.vision.feature_ids).sum())
            earlier_media = list(row.media)
            while n_placeholders > 0:
                media.insert(0, earlier_media.pop())
                n_placeholders -= media[0].features.stop
        positions = row.slice_positions(rest) if media else None
        return Segment(row.ids[rest], parent, media=media, positions=positions)

    def prepare_decoding(self) -> StepContext:
        """Return the backend's preparations for decode steps. Decoders can share them until the weights change."""
        return self.backend.prepare_decoding(self.model.get_decoder(), self.head.layer)

    def decoder(
        self,
        starts: Sequence[Segment],
        max_new_tokens: int,
        step_context: StepContext,
        consumed: Collection[Segment] = (),
        capture: Capture | None = None,
    ) -> Decoder:
        """Start to generate one row from each prefilled segment of `starts`. See `DecodeBatch` for the arguments.

        With `capture`, the steps are replayed from a graph.
        """
        width_step = GRAPH_WIDTH_STEP if capture else 1
        batch = DecodeBatch(starts, self.device, self.backend, max_new_tokens, consumed, width_step)

        @torch.inference_mode()  # a decode step is thousands of small operations, and this makes each cheaper
        def next_logits(tokens: Tensor) -> Tensor:
            with step_context(len(tokens)):
                return self.head(self._run_decoder(tokens[None], batch.advance(), batch))

        def step(tokens: Tensor) -> Tensor:
            return self(partial(next_logits, tokens))

        if capture:
            return GraphDecoder(batch, self._first_logits(starts), step, capture)
        return EagerDecoder(batch, self._first_logits(starts), step)

    def _first_logits(self, starts: Sequence[Segment]) -> Tensor:  # [B, V]
        """Return the logits of the prefills' last hidden states, which are computed once for each distinct start."""
        start_indices = {start: index for index, start in enumerate(dict.fromkeys(starts))}
        last_hidden = []
        for start in start_indices:
            assert start.last_hidden is not None
            last_hidden.append(start.last_hidden)
        logits = self(lambda: self.head(torch.stack(last_hidden)))
        return logits[indices_on([start_indices[start] for start in starts], self.device)]


def response_tokens(groups: Sequence[ResponseGroup]) -> list[int]:
    """List the tokens of all responses, in the order of `Policy.score`."""
    tokens: list[int] = []
    for group in groups:
        for response in group.responses:
            tokens.extend(response)
    return tokens


def _score_mask(groups: Sequence[ResponseGroup]) -> list[int]:
    """List, in the order of `response_tokens`, whether each token needs a score."""
    flags: list[int] = []
    for group in groups:
        masks = group.score_masks or [[1] * len(response) for response in group.responses]
        for mask in masks:
            flags.extend(mask)
    return flags


def _path_tokens(path: Sequence[Segment]) -> list[list[int]]:
    return [segment.ids.tolist() for segment in path]


def _build_text_paths(prompts: Sequence[Prompt]) -> dict[Prompt, list[Segment]]:
    """Build one prefix tree of prompts that have no media and are of similar length."""
    token_ids = {prompt: tuple(prompt.tokens.tolist()) for prompt in prompts}
    longest = max(len(ids) for ids in token_ids.values())
    min_shared = max(MIN_SHARED_TOKENS, longest // MIN_SHARED_DIVISOR)
    paths = build_tree(token_ids.values(), None, min_shared)
    return {prompt: paths[ids] for prompt, ids in token_ids.items()}


def _find_predictors(rows: Sequence[_RowPath], offsets: dict[Segment, int]) -> list[int]:
    """Return, for each response token, the index of the hidden state that predicts it: that of the token before it.

    In the example of `packing`, row 2 was fed a0 a1 y0 y1, and has one more token, say EOS:

        token       a0  a1  y0  y1  EOS
        before it   p2  a0  a1  y0  y1
        index        2   3   4   6   7
    """
    predictors = []
    for row in rows:
        predictors.append(offsets[row.prompt_end] + len(row.prompt_end) - 1)
        for segment in row.response:
            predictors.extend(range(offsets[segment], offsets[segment] + len(segment)))
    return predictors


def _replace_token_mixers(decoder: nn.Module, family: Family) -> bool:
    """Give our forward function to each layer that mixes tokens other than by dense attention.

    The stock ones would let each segment run on into its neighbour in the pack. Returns whether there are any.
    """
    forward_by_class: dict[str | None, Callable[..., Any]] = {
        family.recurrent_layer: delta_net_forward,
        family.convolution_layer: short_convolution_forward,
        family.indexed_layer: indexed_attention_forward,
    }
    layers = [module for module in decoder.modules() if type(module).__name__ in forward_by_class]
    for layer in layers:
        layer.forward = partial(forward_by_class[type(layer).__name__], layer)
    return bool(layers)
