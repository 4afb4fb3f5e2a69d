"""Stages that make a batch's rows: samples and oracles."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from orarl.algorithm.diversity import diversity_metrics
from orarl.batch import Metrics, join, oracle_rows, take, token_lists, with_columns, with_meta, with_rows
from orarl.errors import InputError
from orarl.models.files import ModelFiles
from orarl.runtime.grouping import group_rows
from orarl.tasks.math.answers import boxed_spans
from orarl.tasks.metrics import mean
from orarl.trainer.async_rollout import Group
from orarl.trainer.stage import Stage
from orarl.types import Episode, Example, Oracle, Prompt, Record
from orarl.workers.rewards.functions import Response
from orarl.workers.rollout.interface import Completion

if TYPE_CHECKING:
    from verl import DataProto

GROUP_COLUMNS = ("uid", "draw", "example", "prompt", "ground_truth", "rank")


class Rollout(Stage):
    """Turns each drawn prompt into `rollout.n` sampled rows."""

    def connect(self, earlier: Sequence[Stage], later: Sequence[Stage]) -> None:
        # If the reward gets the responses as they are, it can start on each while the others are still sampled.
        next_change = next((stage for stage in later if not stage.keeps_responses), None)
        self.scores_early = next_change is not None and next_change.scores_rows

    def __call__(self, data: DataProto) -> tuple[DataProto, Metrics]:
        n = self.config.rollout.n
        ahead = self.context.async_rollout
        self._drop_responses_to_changed_prompts(data)
        is_stale = np.array([uid in ahead.responses for uid in data.non_tensor_batch["uid"]])
        if self.scores_early and self.config.algorithm.oracle:
            self._start_scoring_oracles(data)

        completions = self._generate(data)
        policy_version = self.context.step - 1
        if is_stale.any():
            policy_version = max(0, policy_version - ahead.max_staleness)
        repeated = take(data, np.repeat(np.arange(len(data)), n))
        prompts = repeated.non_tensor_batch["prompt"]
        rows = with_rows(
            with_meta(repeated, policy_version=policy_version),
            prompt=[completion.prompt or prompt for completion, prompt in zip(completions, prompts, strict=True)],
            further_rows=[() if self._is_masked(completion) else completion.further_rows for completion in completions],
            sample=list(range(n)) * len(data),
            is_oracle_row=[False] * len(completions),
            truncated=[completion.truncated for completion in completions],
            response_text=[response_text(completion, self.context.files) for completion in completions],
            episode=[completion.episode for completion in completions],
            response_media=[completion.media for completion in completions],
            responses=[completion.ids for completion in completions],
            rollout_log_probs=[completion.log_probs for completion in completions],
            attention_mask=[[1] * len(completion.ids) for completion in completions],
            response_mask=[self._loss_mask(completion) for completion in completions],
        )
        lengths = [completion.sampled_tokens for completion in completions]
        episodes = [completion.episode for completion in completions if completion.episode]
        return rows, _tool_metrics(episodes) | {
            "rollout/length_mean": float(np.mean(lengths)),
            "rollout/length_max": float(max(lengths)),
            "rollout/truncated_share": float(np.mean(rows.non_tensor_batch["truncated"])),
            "rollout/empty_share": mean(not text.strip() for text in rows.non_tensor_batch["response_text"]),
            "rollout/prompt_length_mean": float(np.mean([prompt.length for prompt in data.non_tensor_batch["prompt"]])),
            "rollout/stale_share": float(is_stale.mean()),
        }

    def state_dict(self) -> dict[str, Any]:
        ahead = self.context.async_rollout
        return {"expected_longest": ahead.expected_longest} if ahead.max_staleness else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "expected_longest" in state:
            self.context.async_rollout.expected_longest = state["expected_longest"]

    def _drop_responses_to_changed_prompts(self, data: DataProto) -> None:
        """Responses that were sampled ahead are to the record's prompt, which an earlier stage may have replaced."""
        columns = data.non_tensor_batch
        for uid, prompt, example in zip(columns["uid"], columns["prompt"], columns["example"], strict=True):
            if prompt != example.prompt:
                self.context.async_rollout.responses.pop(uid, None)

    def _generate(self, data: DataProto) -> list[Completion]:
        """Return the samples of these groups, in order."""
        context = self.context
        step = context.current
        columns = data.non_tensor_batch
        examples = dict(zip(columns["uid"], columns["example"], strict=True))
        groups = []
        for row, uid in enumerate(columns["uid"]):
            draw = int(columns["draw"][row])
            requests = context.loader.requests(step.global_step, draw, columns["prompt"][row], examples[uid])
            groups.append(Group(uid, requests, int(columns["rank"][row])))

        def on_finished(uid: str, completion: Completion) -> None:
            if self.scores_early:
                context.rewards.start_scoring(as_response(completion, examples[uid].record, context.files))

        return context.async_rollout.generate(
            step.global_step, groups, step.workers, step.samplers, looks_ahead=step.uses_loader, on_finished=on_finished
        )

    def _start_scoring_oracles(self, groups: DataProto) -> None:
        for example in groups.non_tensor_batch["example"]:
            oracle = example.oracle
            if oracle:
                self.context.rewards.start_scoring(
                    Response(oracle.text, oracle.ids.tolist(), example.record, oracle.episode)
                )

    def _is_masked(self, completion: Completion) -> bool:
        return completion.truncated and self.config.rollout.mask_truncated

    def _loss_mask(self, completion: Completion) -> Sequence[int]:
        if self._is_masked(completion):
            return [0] * len(completion.ids)
        return completion.mask


class AnswerCut(Stage):
    """Ends each sample with the token that closes its first boxed answer after any thought."""

    def enabled(self) -> bool:
        if not self.config.rollout.answer_cut:
            return False
        if any(example.prompt.is_multi_turn for example in self.context.loader.examples):
            raise InputError("rollout.answer_cut would cut episodes short, and these records have tools. Unset it.")
        return True

    def __call__(self, data: DataProto) -> tuple[DataProto, Metrics]:
        responses = token_lists(data)
        shortened = list(map(self._through_first_box, responses, data.non_tensor_batch["example"]))
        is_cut = np.array([len(short) < len(whole) for short, whole in zip(shortened, responses, strict=True)])
        lengths = torch.tensor([len(ids) for ids in shortened])
        attention_mask = (torch.arange(data.batch["responses"].shape[1]) < lengths[:, None]).long()
        # A sample that reached the token limit after its answer is not truncated any more, and gets its loss back.
        was_truncated = data.non_tensor_batch["truncated"]
        regains_loss = torch.from_numpy(is_cut & was_truncated)[:, None]
        result = with_columns(
            with_rows(data, response_text=self.context.files.decode(shortened)),
            attention_mask=attention_mask,
            response_mask=torch.where(regains_loss, attention_mask, data.batch["response_mask"] * attention_mask),
            truncated=was_truncated & ~is_cut,
        )
        return result, {"rollout/answer_cut_share": float(is_cut.mean())}

    def _through_first_box(self, ids: list[int], example: Example) -> list[int]:
        def has_a_box(length: int) -> bool:
            text = self.context.files.decode([ids[:length]])[0]
            return bool(boxed_spans(example.record.final(text)))

        return ids[: bisect_left(range(len(ids)), True, key=has_a_box)]


class OracleRows(Stage):
    """Appends the oracle of each group that has one as one more response, after all sampled rows."""

    keeps_responses = True

    def enabled(self) -> bool:
        return self.config.algorithm.oracle

    def __call__(self, data: DataProto) -> tuple[DataProto, Metrics]:
        first_rows = [rows[0] for rows in group_rows(data.non_tensor_batch["uid"]).values()]
        with_oracle = [row for row in first_rows if data.non_tensor_batch["example"][row].oracle]
        metrics = {"orarl/oracle_share": len(with_oracle) / len(first_rows)}
        if not with_oracle:
            return data, metrics

        has_samples = data.batch is not None
        groups = take(data.select(non_tensor_batch_keys=GROUP_COLUMNS), with_oracle)
        groups.batch = None
        oracles = [example.oracle for example in groups.non_tensor_batch["example"]]
        prompts = []
        responses = []
        masks = []
        for prompt, oracle in zip(groups.non_tensor_batch["prompt"], oracles, strict=True):
            ids = oracle.ids
            mask = np.ones(len(ids)) if oracle.mask is None else oracle.mask
            if oracle.supervised_turns and not has_samples:  # beside samples, it must answer the same prompt as they
                prompt, ids, mask = _with_earlier_turns(prompt, oracle, mask)
            prompts.append(oracle.prompt or prompt)
            responses.append(ids)
            masks.append(mask)

        rows = with_rows(
            groups,
            prompt=prompts,
            sample=[-1] * len(oracles),
            is_oracle_row=[True] * len(oracles),
            truncated=[False] * len(oracles),
            response_text=[oracle.text for oracle in oracles],
            responses=responses,
            attention_mask=[np.ones(len(ids)) for ids in responses],
            response_mask=masks,
            episode=[oracle.episode for oracle in oracles],
            response_media=[oracle.media for oracle in oracles],
            further_rows=[oracle.further_rows for oracle in oracles],
        )
        return (join([data, rows]) if has_samples else rows), metrics


class Diversity(Stage):
    """Measures how much a group's samples differ."""

    keeps_responses = True

    def __call__(self, data: DataProto) -> tuple[DataProto, Metrics]:
        tokens = token_lists(data)
        for row, episode in enumerate(data.non_tensor_batch.get("episode", ())):
            if episode is not None:  # leave out what tools wrote
                tokens[row] = data.batch["responses"][row][data.batch["response_mask"][row].bool()].tolist()
        groups = group_rows(data.non_tensor_batch["uid"], ~oracle_rows(data))
        return data, diversity_metrics([[tokens[row] for row in rows] for rows in groups.values()])


def as_response(completion: Completion, record: Record, files: ModelFiles) -> Response:
    """Return a completion in the form that a reward takes."""
    return Response(response_text(completion, files), completion.ids, record, completion.episode, completion.truncated)


def response_text(completion: Completion, files: ModelFiles) -> str:
    """Return the decoded response; of an episode, its last turn."""
    if completion.episode:
        return completion.episode.turns[-1].text
    return files.decode([completion.ids])[0]


def _with_earlier_turns(prompt: Prompt, oracle: Oracle, mask: np.ndarray) -> tuple[Prompt, np.ndarray, np.ndarray]:
    """Move the prompt's end, from its first supervised turn on, into the response. Return prompt, response and mask."""
    prompt_mask = np.zeros(len(prompt.tokens))
    for start, end in oracle.supervised_turns:
        prompt_mask[start:end] = 1
    split = oracle.supervised_turns[0][0]
    repeats = None if prompt.repeats is None else prompt.repeats[:split]
    shorter_prompt = replace(prompt, tokens=prompt.tokens[:split], repeats=repeats)
    response = np.concatenate([prompt.tokens[split:], oracle.ids])
    return shorter_prompt, response, np.concatenate([prompt_mask[split:], mask])


def _tool_metrics(episodes: Sequence[Episode]) -> Metrics:
    if not episodes:
        return {}
    calls = [call for episode in episodes for call in episode.calls]
    return {
        "tools/calls_mean": len(calls) / len(episodes),
        "tools/turns_mean": mean(len(episode.turns) for episode in episodes),
        "tools/failed_share": mean(call.failed for call in calls),
        "tools/stopped_share": mean(episode.stopped for episode in episodes),
    }
