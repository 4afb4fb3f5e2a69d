"""The plain path: transformers' own forward on whole rows. It serves any model, and tests compare with it."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from orarl import versions
from orarl.types import Prompt
from orarl.workers.model.head import Distribution, Entropy, Scores, score_tokens
from orarl.workers.model.packing import Segment
from orarl.workers.model.policy import Decoder, Policy, Replies


class PaddedPolicy(Policy):
    """Gives each row a line of its own, prompt included."""

    shares_prefix = False

    def decoder(self, prompt: Prompt, rows: int) -> Decoder:
        """Rows with one past. They need no padding, which not every kind of layer can skip."""
        return _PlainDecoder(self, self._segment(prompt), rows)

    def _score(self, work: Sequence[Replies], distribution: Distribution, entropy: Entropy) -> Scores:
        pairs = [(replies.prompt, response) for replies in work for response in replies.responses]
        segments = [self._row(replies.prompt, *row) for replies in work for row in replies.rows()]
        prompts, rows = [prompt for prompt, _ in pairs], [segment.ids for segment in segments]
        ids = pad_sequence(rows, batch_first=True).to(self.device)  # on the right, where no real token looks
        mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True).to(self.device)
        needed = ids.shape[1] - min(prompt.length for prompt in prompts) + 1
        logits, _ = self._logits(ids, segments, 0, needed, attention_mask=mask, use_cache=False)
        skipped = ids.shape[1] - logits.shape[1]
        chosen = [
            row[prompt.length - 1 - skipped :][: len(response)]
            for row, (prompt, response) in zip(logits, pairs, strict=True)
        ]
        targets = torch.tensor([token for _, response in pairs for token in response], device=self.device).long()
        return score_tokens(nn.Identity(), torch.cat(chosen), targets, self.vocabulary, distribution, entropy)

    def _logits(
        self, ids: Tensor, prompts: Sequence[Segment], past: int, last: int, **options: Any
    ) -> tuple[Tensor, Any]:
        """The logits of at least the `last` positions of `ids` [B, T], which follow `past` cached ones."""
        if self.vision is None:
            output = self.model(input_ids=ids, logits_to_keep=last, **options)
            return output.logits, output
        # The top-level forward cannot take features that are already computed.
        width = ids.shape[1]
        rows = [segment.positions_to(past + width)[:, past:] for segment in prompts]
        positions = torch.stack(torch.broadcast_tensors(*rows), dim=1).squeeze(0)
        inputs = self.vision.inputs(
            ids, [] if past else [(row * width, segment) for row, segment in enumerate(prompts)]
        )
        output = self.model.get_decoder()(**inputs, position_ids=positions.to(self.device), **options)
        return self.model.get_output_embeddings()(output.last_hidden_state[:, -last:]), output


class _PlainDecoder:
    """Finished rows stay in the model's cache, whose kinds have no common way to drop one."""

    def __init__(self, policy: PaddedPolicy, prompt: Segment, rows: int) -> None:
        self.policy, self.prompts = policy, [prompt] * rows
        self.ids = prompt.ids.to(policy.device).repeat(rows, 1)
        self.live = torch.arange(rows, device=policy.device)
        self.twins: Sequence[Hashable] = range(rows)
        self.cache: dict[str, Any] = {}
        self._run()

    def feed(self, tokens: Tensor, rows: list[int] | None = None) -> None:
        if rows is not None:
            self.live = self.live[rows]
        self.ids = torch.cat([self.ids, self.ids[:, -1:].index_copy(0, self.live, tokens[:, None])], 1)
        self._run()

    def state(self, row: int, ids: Sequence[int], whole: bool = False) -> None:
        return None

    def _run(self) -> None:
        past = self.ids.shape[1] - 1 if self.cache else 0
        logits, output = self.policy(
            lambda: self.policy._logits(self.ids[:, past:], self.prompts, past, 1, use_cache=True, **self.cache)
        )
        returned = [name for name in versions.CACHE_NAMES if name in output.keys()]  # noqa: SIM118
        self.cache = {name: output[name] for name in returned[:1]}
        self.logits = logits[self.live, -1]
