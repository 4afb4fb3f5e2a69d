"""The shared-prefix policy: encode prompts once, then continue responses from their state."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from orarl.data.types import Prompt
from orarl.workers.model.attention import IMPLEMENTATION
from orarl.workers.model.decoding import DecodeBatch
from orarl.workers.model.head import Distribution, Scores, score_tokens
from orarl.workers.model.packing import Pack, Segment
from orarl.workers.model.vision import Vision


class Group(NamedTuple):
    prompt: Prompt
    responses: Sequence[Sequence[int]]
    encoded: Segment | None = None  # the prompt's state, if an earlier pass kept it


class Decoder(Protocol):
    """Rows that advance one token at a time."""

    logits: Tensor  # [B, V], for each row's next token
    can_fork: bool  # whether `rows` may name a row twice

    def feed(self, tokens: Tensor, rows: list[int] | None = None) -> None:
        """Keep only `rows`, if given, then append one token [B] to each."""


class Policy(nn.Module):
    """A language model as the trainer uses it. Every use of a weight runs inside `forward`, where FSDP2 gathers it."""

    shares_prefix: bool

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.device = torch.device("cpu")
        self.vision: Vision | None = None
        self.vocabulary: int = model.get_output_embeddings().out_features

    def forward(self, operation: Callable[[], Any]) -> Any:
        return operation()

    def score(self, groups: Sequence[Group], distribution: Distribution, entropy: bool = False) -> Scores:
        """One value per response token, [N], in the order of groups, rows and tokens."""

        def operation() -> Scores:
            scores = self._score(groups, distribution, entropy)
            return scores._replace(log_probs=scores.log_probs + self.vision.zero()) if self.vision else scores

        return self(operation)

    def _segment(self, prompt: Prompt, keep: bool = False) -> Segment:
        positions = self.vision.positions(prompt) if self.vision else None
        return Segment(torch.tensor(prompt.ids, dtype=torch.long), keep=keep, prompt=prompt, positions=positions)

    def _score(self, groups: Sequence[Group], distribution: Distribution, entropy: bool) -> Scores:
        raise NotImplementedError

    def _targets(self, groups: Sequence[Group]) -> Tensor:
        tokens = [token for group in groups for response in group.responses for token in response]
        return torch.tensor(tokens, dtype=torch.long, device=self.device)


class SharedPrefixPolicy(Policy):
    shares_prefix = True

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        model.get_decoder().config._attn_implementation = IMPLEMENTATION  # a vision tower keeps its own

    def encode(self, prompts: Sequence[Prompt]) -> list[Segment]:
        """Each prompt's state, from one pass. With gradients on, it keeps its graph."""
        segments = [self._segment(prompt, keep=True) for prompt in prompts]
        self(lambda: self._run(segments)[1])
        return segments

    def decoder(self, prompts: Sequence[Segment]) -> Decoder:
        """One row for each entry of `prompts`; repeated entries share their state."""
        return _SharedDecoder(self, prompts)

    def _score(self, groups: Sequence[Group], distribution: Distribution, entropy: bool) -> Scores:
        segments: list[Segment] = []
        rows: list[tuple[Segment, Segment | None]] = []
        for group in groups:
            prompt = self._segment(group.prompt) if group.encoded is None else group.encoded
            # A response's last token predicts nothing, and equal responses are computed once.
            inputs = [tuple(response[:-1]) for response in group.responses if len(response)]
            unique = {ids: Segment(torch.tensor(ids), prompt) for ids in inputs if ids}
            segments += [prompt] * (group.encoded is None) + list(unique.values())
            rows += [(prompt, unique.get(ids)) for ids in inputs]

        offsets, hidden = self._run(segments) if segments else ({}, None)
        kept = [group.encoded for group in groups if group.encoded is not None]
        last = {prompt: sum(map(len, segments)) + number for number, prompt in enumerate(kept)}
        last |= {segment: offset + len(segment) - 1 for segment, offset in offsets.items()}
        table = torch.cat(([] if hidden is None else [hidden]) + [prompt.tensors()[0][None] for prompt in kept])
        index = []
        for prompt, response in rows:
            index += [last[prompt], *(range(offsets[response], last[response] + 1) if response else ())]
        hidden = table.index_select(0, torch.tensor(index, dtype=torch.long, device=self.device))
        head = self.model.get_output_embeddings()
        return score_tokens(head, hidden, self._targets(groups), self.vocabulary, distribution, entropy)

    def _run(self, segments: Sequence[Segment]) -> tuple[dict[Segment, int], Tensor]:
        """Where each segment starts, and the final hidden states [T, H]."""
        pack = Pack(segments, self.device)
        hidden = self._hidden(pack.ids, pack.positions, pack)
        offsets = pack.close()
        for segment in segments:
            if segment.keep:
                segment.last_hidden = hidden[offsets[segment] + len(segment) - 1].clone()
        return offsets, hidden

    def _hidden(self, ids: Tensor, positions: Tensor, layout: Pack | DecodeBatch) -> Tensor:  # [T, H]
        inputs = (
            self.vision.inputs(ids, layout.prompts) if self.vision and isinstance(layout, Pack) else {"input_ids": ids}
        )
        output = self.model.get_decoder()(**inputs, position_ids=positions, use_cache=False, layout=layout)
        return output.last_hidden_state[0]


class _SharedDecoder:
    can_fork = True

    def __init__(self, policy: SharedPrefixPolicy, prompts: Sequence[Segment]) -> None:
        self.policy = policy
        self.head = policy.model.get_output_embeddings()
        self.batch = DecodeBatch(prompts, policy.device)
        last = torch.stack([prompt.tensors()[0] for prompt in self.batch.prompts])
        self.logits = policy(lambda: self.head(last))[self.batch.group]

    def feed(self, tokens: Tensor, rows: list[int] | None = None) -> None:
        if rows is not None:
            self.batch.keep(rows)
        self.logits = self.policy(
            lambda: self.head(self.policy._hidden(tokens[None], self.batch.advance(), self.batch))
        )
