"""The plain path: transformers' own forward on padded rows. It serves any model, and tests compare with it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from orarl import versions
from orarl.types import Prompt
from orarl.workers.model.decoders import Decoder
from orarl.workers.model.head import Distribution, Entropy, Scores, score_tokens
from orarl.workers.model.packing import Segment
from orarl.workers.model.policy import Policy, ResponseGroup, response_tokens


class PaddedPolicy(Policy):
    """A policy that computes every row in full, with its own copy of the prompt."""

    shares_prefix = False

    def decoder(self, prompt: Prompt, rows: int) -> Decoder:
        """Start to generate `rows` rows from one prompt. Several would need padding, which not every layer can skip."""
        return _PaddedDecoder(self, self._prompt_segment(prompt), rows)

    def _score(self, groups: Sequence[ResponseGroup], distribution: Distribution, entropy: Entropy) -> Scores:
        rows = []
        first_predictors = []  # of each row: the position whose logits predict its first response token
        response_lengths = []
        for group in groups:
            for response, media in group.responses_with_media():
                rows.append(self._row_segment(group.prompt, response, media))
                first_predictors.append(group.prompt.length - 1)
                response_lengths.append(len(response))

        # The padding is on the right, where no real token looks.
        ids = pad_sequence([row.ids for row in rows], batch_first=True).to(self.device)
        mask = pad_sequence([torch.ones_like(row.ids) for row in rows], batch_first=True).to(self.device)
        width = ids.shape[1]
        logits, _ = self._run_model(
            ids, rows, n_cached=0, n_logits=width - min(first_predictors), attention_mask=mask, use_cache=False
        )

        n_skipped = width - logits.shape[1]  # some models return all logits, whatever they are asked for
        response_logits = []
        for row_logits, first_predictor, length in zip(logits, first_predictors, response_lengths, strict=True):
            start = first_predictor - n_skipped
            response_logits.append(row_logits[start : start + length])
        return score_tokens(
            head=nn.Identity(),  # the model has already applied its head
            hidden=torch.cat(response_logits),
            targets=torch.tensor(response_tokens(groups), dtype=torch.long, device=self.device),
            vocabulary=self.vocabulary,
            distribution=distribution,
            entropy=entropy,
        )

    def _run_model(
        self, ids: Tensor, rows: Sequence[Segment], *, n_cached: int, n_logits: int, **options: Any
    ) -> tuple[Tensor, Any]:
        """Return the logits of at least the last `n_logits` positions of `ids` [B, T], and the model's whole output.

        `ids` follow `n_cached` tokens that are in the model's cache. `rows` give each row's media and position ids.
        """
        if self.vision is None:
            output = self.model(input_ids=ids, logits_to_keep=n_logits, **options)
            return output.logits, output

        # A vision model's top-level forward cannot take features that are already computed, so we call its decoder.
        width = ids.shape[1]
        row_positions = [row.position_ids(n_cached + width)[:, n_cached:] for row in rows]
        positions = torch.stack(torch.broadcast_tensors(*row_positions), dim=1).squeeze(0)  # [B, T], or [axes, B, T]
        offsets = [] if n_cached else [(row, index * width) for index, row in enumerate(rows)]
        inputs = self.vision.decoder_inputs(ids, offsets)
        output = self.model.get_decoder()(**inputs, position_ids=positions.to(self.device), **options)
        return self.model.get_output_embeddings()(output.last_hidden_state[:, -n_logits:]), output


class _PaddedDecoder(Decoder):
    """A `Decoder` on transformers' own cache. Finished rows stay in it, as its kinds have no common way to drop one."""

    def __init__(self, policy: PaddedPolicy, prompt: Segment, rows: int) -> None:
        self.policy = policy
        self.prompts = [prompt] * rows
        self.ids = prompt.ids.to(policy.device).repeat(rows, 1)  # of all rows, finished or not
        self.active_rows = torch.arange(rows, device=policy.device)
        self.shares_rows = range(rows)  # all differ, since a row cannot fork
        self.cache: dict[str, Any] = {}  # the model's cache, under the keyword by which the model takes it
        self._compute_logits()

    def feed(self, tokens: Tensor, rows: list[int] | None = None) -> None:
        if rows is not None:
            self.active_rows = self.active_rows[rows]
        # A finished row repeats its last token.
        new_ids = self.ids[:, -1:].index_copy(0, self.active_rows, tokens[:, None])
        self.ids = torch.cat([self.ids, new_ids], dim=1)
        self._compute_logits()

    def state(self, row: int, ids: Sequence[int], with_prompt: bool = False) -> None:
        return None

    def _compute_logits(self) -> None:
        n_cached = self.ids.shape[1] - 1 if self.cache else 0

        def operation() -> tuple[Tensor, Any]:
            new_ids = self.ids[:, n_cached:]
            return self.policy._run_model(
                new_ids, self.prompts, n_cached=n_cached, n_logits=1, use_cache=True, **self.cache
            )

        logits, output = self.policy(operation)
        self.cache = _find_cache(output)
        self.logits = logits[self.active_rows, -1]


def _find_cache(output: Any) -> dict[str, Any]:
    """Return the cache in a model's output under its name, or an empty dict if the model returned none."""
    returned = output.keys()
    for name in versions.CACHE_NAMES:
        if name in returned:
            return {name: output[name]}
    return {}
