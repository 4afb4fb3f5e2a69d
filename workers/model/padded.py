"""The plain path: transformers' own forward on whole rows. It serves any model, and tests compare with it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from orarl.data.types import Prompt
from orarl.workers.model.head import Distribution, Scores, score_tokens
from orarl.workers.model.policy import Decoder, Group, Policy


class PaddedPolicy(Policy):
    shares_prefix = False

    def decoder(self, prompt: Prompt, rows: int) -> Decoder:
        """Rows of one prompt. They need no padding, which not every kind of layer can skip."""
        return _PlainDecoder(self, prompt, rows)

    def _score(self, groups: Sequence[Group], distribution: Distribution, entropy: bool) -> Scores:
        pairs = [(group.prompt, response) for group in groups for response in group.responses]
        rows = [torch.tensor([*prompt.ids, *response[:-1]]) for prompt, response in pairs]
        ids = pad_sequence(rows, batch_first=True).to(self.device)  # on the right, where no real token looks
        mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True).to(self.device)
        needed = ids.shape[1] - min(len(prompt.ids) for prompt, _ in pairs) + 1
        logits = self.model(input_ids=ids, attention_mask=mask, use_cache=False, logits_to_keep=needed).logits
        skipped = ids.shape[1] - logits.shape[1]
        chosen = [
            row[len(prompt.ids) - 1 - skipped :][: len(response)]
            for row, (prompt, response) in zip(logits, pairs, strict=True)
        ]
        targets = self._targets(groups)
        return score_tokens(nn.Identity(), torch.cat(chosen), targets, self.vocabulary, distribution, entropy)


class _PlainDecoder:
    """Finished rows stay in the model's cache, whose kinds have no common way to drop one."""

    can_fork = False

    def __init__(self, policy: PaddedPolicy, prompt: Prompt, rows: int) -> None:
        self.policy = policy
        self.ids = torch.tensor(prompt.ids, dtype=torch.long, device=policy.device).repeat(rows, 1)
        self.live = torch.arange(rows, device=policy.device)
        self.cache: dict[str, Any] = {}
        self._run()

    def feed(self, tokens: Tensor, rows: list[int] | None = None) -> None:
        if rows is not None:
            self.live = self.live[rows]
        self.ids = torch.cat([self.ids, self.ids[:, -1:].index_copy(0, self.live, tokens[:, None])], 1)
        self._run()

    def _run(self) -> None:
        ids = self.ids[:, -1:] if self.cache else self.ids
        output = self.policy(lambda: self.policy.model(input_ids=ids, use_cache=True, logits_to_keep=1, **self.cache))
        self.cache = {name: output[name] for name in ("past_key_values", "cache_params") if name in output}
        self.logits = output.logits[self.live, -1]
