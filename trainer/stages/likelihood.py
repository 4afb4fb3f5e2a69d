"""Put the label in place of each sample's own answer, so that the loss can ask how likely the reasoning makes it."""

from __future__ import annotations

from bisect import bisect_left
from typing import TYPE_CHECKING, NamedTuple

from orarl.batch import Metrics, on_last_token, token_lists, with_columns, with_rows
from orarl.errors import InputError, brief
from orarl.trainer.stage import Context, Stage
from orarl.types import Example, Thinking

if TYPE_CHECKING:
    from verl import DataProto

MARKERS = "<answer>", "\\boxed{", "####", "Answer:"  # the first that a label has opens its answer


class Label(NamedTuple):
    """The end of a right reply."""

    marker: str
    rest: str  # the answer and its closing, escaped for encoding


class Cut(NamedTuple):
    """A sample without its answer."""

    kept: list[int]
    bridge: str  # the text from there to the marker's end
    marked: bool  # whether the sample wrote the marker itself


class ForcedAnswer(Stage):
    """Each row becomes its reasoning and then the label, which `forced_mask` marks."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        if self.config.rollout.mask_truncated:
            raise InputError("algorithm=likelihood ends every sample with the label. Unset rollout.mask_truncated.")
        self.files, examples = context.files, context.source.examples
        self.labels = {example: self._label(example) for example in examples}
        for example, ids in zip(examples, self.files.codec.encode([*map("".join, self.labels.values())]), strict=True):
            if example.prompt.length + context.source.max_new_tokens + len(ids) >= self.files.context:
                raise InputError(
                    f"{example.record.where}: its prompt, a sample and its label exceed the model's "
                    f"{self.files.context} positions. Lower rollout.max_new_tokens."
                )

    def _label(self, example: Example) -> Label:
        text, where = self.context.writer.label(example.record), example.record.where
        if example.prompt.is_multi_turn:
            raise InputError(f"{where} offers tools, and algorithm=likelihood is for replies of one turn. Use grpo.")
        if text is None:
            raise InputError(f"{where} has no label, which algorithm=likelihood needs. Give it one, or use grpo.")
        if (marker := next((marker for marker in MARKERS if marker in text), None)) is None:
            raise InputError(
                f"{where}: algorithm=likelihood must know where a reply's answer starts, and the label {brief(text)} "
                f"has none of {', '.join(MARKERS)}. Ask for one in the prompt, and write the label so, as in "
                "data.oracle_template='<answer>{{ answer }}</answer>'."
            )
        return Label(marker, text.rpartition(marker)[2])

    def __call__(self, data: DataProto) -> tuple[DataProto, Metrics]:
        labels = [self.labels[example] for example in data.non_tensor_batch["example"]]
        thinking = [example.record.thinking for example in data.non_tensor_batch["example"]]
        cuts = list(map(self._cut, token_lists(data), [label.marker for label in labels], thinking))
        texts = [cut.bridge + label.rest + self.files.turns.ending for cut, label in zip(cuts, labels, strict=True)]
        forced = [[*ids.tolist(), self.files.end_of_turn] for ids in self.files.codec.encode(texts)]
        pairs = [(cut.kept, tail) for cut, tail in zip(cuts, forced, strict=True)]
        ones = [[1] * len(kept + tail) for kept, tail in pairs]
        sampled = zip(data.batch["rollout_log_probs"].tolist(), pairs, strict=True)
        rows = with_rows(
            data,
            responses=[kept + tail for kept, tail in pairs],
            attention_mask=ones,
            response_mask=ones,
            forced_mask=[[0] * len(kept) + [1] * len(tail) for kept, tail in pairs],
            rollout_log_probs=[values[: len(kept)] + [0.0] * len(tail) for values, (kept, tail) in sampled],
        )
        rewards = [name for name in ("token_level_scores", "token_level_rewards") if name in data.batch]
        rows = with_columns(rows, **{name: on_last_token(rows, data.batch[name].sum(1)) for name in rewards})
        return rows, {
            "likelihood/reasoning_length": sum(len(cut.kept) for cut in cuts) / len(cuts),
            "likelihood/unmarked_share": sum(not cut.marked for cut in cuts) / len(cuts),
        }

    def _cut(self, ids: list[int], marker: str, thinking: Thinking) -> Cut:
        """Before the token that completes the first marker after any thinking, as it may also open the answer."""
        decode = self.files.turns.read
        ids = ids[:-1] if ids[-1] in self.files.eos_ids else ids
        text = decode(ids)
        if (thinking.opened or thinking.opening in text) and thinking.closing not in text:
            return Cut(ids, self.files.turns.tags[1] + marker, False)
        start = max(0, text.find(thinking.closing))
        if (found := text.find(marker, start)) < 0:
            return Cut(ids, marker, False)
        count = bisect_left(range(len(ids)), True, key=lambda last: marker in decode(ids[: last + 1])[start:])
        return Cut(ids[:count], text[len(decode(ids[:count])) : found + len(marker)], True)
