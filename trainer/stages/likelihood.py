"""Put the label in place of each sample's answer, so that the loss can ask how likely the reasoning makes it."""

from __future__ import annotations

from bisect import bisect_left
from typing import TYPE_CHECKING, NamedTuple

from orarl.batch import Metrics, on_last_token, token_lists, with_columns, with_rows
from orarl.errors import InputError, brief
from orarl.trainer.stage import Context, Stage
from orarl.types import Example, Thinking

if TYPE_CHECKING:
    from verl import DataProto

MARKERS = "<answer>", "\\boxed{", "####", "Answer:"  # the first of these that a label has opens its answer


class FinalAnswer(NamedTuple):
    """The end of a label, from the marker that opens its answer."""

    marker: str
    rest: str  # the answer and its closing, escaped for encoding


class Reasoning(NamedTuple):
    """A sample without its answer."""

    ids: list[int]
    bridge: str  # the text from the last of those ids to the end of the marker
    wrote_marker: bool


class ForcedAnswer(Stage):
    """Makes each row its own reasoning followed by the label, whose tokens `forced_mask` marks."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        if self.config.rollout.mask_truncated:
            raise InputError("algorithm=likelihood ends every sample with the label. Unset rollout.mask_truncated.")
        self.files = context.files
        self._final_answers(list(context.loader.examples))  # so that a bad label fails before the model loads

    def __call__(self, data: DataProto) -> tuple[DataProto, Metrics]:
        examples = list(data.non_tensor_batch["example"])
        reasonings = []
        endings = []
        for example, ids, answer in zip(examples, token_lists(data), self._final_answers(examples), strict=True):
            reasoning = self._cut_answer(ids, answer.marker, example.record.thinking)
            reasonings.append(reasoning)
            endings.append(reasoning.bridge + answer.rest + self.files.turns.ending)

        responses = []
        forced_masks = []
        log_probs = []
        sampled_log_probs = data.batch["rollout_log_probs"].tolist()
        for reasoning, ending, sampled in zip(
            reasonings, self.files.codec.encode(endings), sampled_log_probs, strict=True
        ):
            forced = [*ending.tolist(), self.files.end_of_turn]
            responses.append(reasoning.ids + forced)
            forced_masks.append([0] * len(reasoning.ids) + [1] * len(forced))
            log_probs.append(sampled[: len(reasoning.ids)] + [0.0] * len(forced))

        ones = [[1] * len(ids) for ids in responses]
        result = with_rows(
            data,
            responses=responses,
            attention_mask=ones,
            response_mask=ones,
            forced_mask=forced_masks,
            rollout_log_probs=log_probs,
        )
        for name in ("token_level_scores", "token_level_rewards"):
            if name in data.batch:  # a reward lies on the last token, which has moved
                result = with_columns(result, **{name: on_last_token(result, data.batch[name].sum(1))})
        return result, {
            "likelihood/reasoning_length": sum(len(reasoning.ids) for reasoning in reasonings) / len(data),
            "likelihood/unmarked_share": sum(not reasoning.wrote_marker for reasoning in reasonings) / len(data),
        }

    def _final_answers(self, examples: list[Example]) -> list[FinalAnswer]:
        """Return the end of each example's label, and check that it fits after the longest sample."""
        answers = [self._final_answer(example) for example in examples]
        encoded = self.files.codec.encode([answer.marker + answer.rest for answer in answers])
        for example, ids in zip(examples, encoded, strict=True):
            if example.prompt.length + self.context.loader.max_new_tokens + len(ids) >= self.files.context:
                raise InputError(
                    f"{example.record.where}: its prompt, a sample and its label exceed the model's "
                    f"{self.files.context} positions. Lower rollout.max_new_tokens."
                )
        return answers

    def _final_answer(self, example: Example) -> FinalAnswer:
        where = example.record.where
        if example.prompt.is_multi_turn:
            raise InputError(f"{where} offers tools, and algorithm=likelihood is for responses of one turn. Use grpo.")
        label = self.context.oracle_writer.label(example.record)
        if label is None:
            raise InputError(f"{where} has no label, which algorithm=likelihood needs. Give it one, or use grpo.")
        for marker in MARKERS:
            if marker in label:
                return FinalAnswer(marker, label.rpartition(marker)[2])
        raise InputError(
            f"{where}: algorithm=likelihood must know where a response's answer starts, and the label {brief(label)} "
            f"has none of {', '.join(MARKERS)}. Ask for one in the prompt, and write the label so, as in "
            "data.oracle_template='<answer>{{ answer }}</answer>'."
        )

    def _cut_answer(self, ids: list[int], marker: str, thinking: Thinking) -> Reasoning:
        """Cut before the token that completes the first marker after any thinking. That token may begin the answer."""
        decode = self.files.turns.read
        if ids[-1] in self.files.eos_ids:
            ids = ids[:-1]
        text = decode(ids)
        began_thinking = thinking.opened or thinking.opening in text
        if began_thinking and thinking.closing not in text:
            return Reasoning(ids, self.files.turns.tags[1] + marker, wrote_marker=False)
        after_thinking = max(0, text.find(thinking.closing))
        marker_start = text.find(marker, after_thinking)
        if marker_start < 0:
            return Reasoning(ids, marker, wrote_marker=False)

        def completes_marker(index: int) -> bool:
            return marker in decode(ids[: index + 1])[after_thinking:]

        kept = ids[: bisect_left(range(len(ids)), True, key=completes_marker)]
        return Reasoning(kept, text[len(decode(kept)) : marker_start + len(marker)], wrote_marker=True)
