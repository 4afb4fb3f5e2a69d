"""Stages that make a batch's rows: samples and oracles."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice, repeat
from typing import TYPE_CHECKING

import numpy as np
import torch

from orarl.algorithm.diversity import diversity_metrics
from orarl.algorithm.groups import group_rows
from orarl.batch import Metrics, join, oracle_rows, take, token_lists, with_columns, with_meta, with_rows
from orarl.errors import InputError
from orarl.models.files import ModelFiles
from orarl.tasks.math.answers import boxed_spans
from orarl.tasks.parsing import mean
from orarl.trainer.stage import Stage
from orarl.types import Episode, Example, Oracle, Prompt, Record
from orarl.workers.rewards.functions import Response
from orarl.workers.rollout.interface import Completion

if TYPE_CHECKING:
    from verl import DataProto

GROUP_COLUMNS = ("uid", "draw", "example", "prompt", "ground_truth", "rank")


class Rollout(Stage):
    """Turns each drawn prompt into `rollout.n` sampled rows."""

    @cached_property
    def scores_early(self) -> bool:
        """Whether the reward gets the replies as they are, and so may start on each as it ends."""
        names = [*self.config.algorithm.collect, *self.config.algorithm.stages]
        between = (
            names[names.index("rollout") + 1 : names.index("reward")] if {"rollout", "reward"} <= {*names} else ["?"]
        )
        return {*between} <= {"answer_cut", "oracle", "diversity"} and not self.config.rollout.answer_cut

    def __call__(self, data: DataProto) -> tuple[DataProto, Metrics]:
        context, settings = self.context, self.config.rollout
        columns, ahead = data.non_tensor_batch, context.source.overlap.ready
        drawn = zip(columns["draw"].tolist(), columns["prompt"], columns["example"], strict=True)
        groups, limit = [context.source.requests(context.step, *group) for group in drawn], context.source.longest_reply
        stale = np.array([uid in ahead for uid in columns["uid"]])
        requests = [request for group, early in zip(groups, stale, strict=True) if not early for request in group]
        ranks = np.repeat(columns["rank"][~stale], settings.n).tolist()
        examples = np.repeat(columns["example"][~stale], settings.n)

        def heard(place: int, reply: Completion) -> None:
            if self.scores_early:
                context.rewards.begin(as_response(reply, examples[place].record, context.files))

        for example in columns["example"] if self.scores_early and self.config.algorithm.oracle else ():
            if oracle := example.oracle:
                context.rewards.begin(Response(oracle.text, oracle.ids.tolist(), example.record, oracle.episode))
        fresh = iter(context.workers.generate(requests, ranks, limit, for_update=True, heard=heard) if ranks else ())
        done = [c for uid in columns["uid"] for c in ahead.get(uid) or islice(fresh, settings.n)]
        samples = list(range(settings.n)) * len(data)
        data = with_meta(
            take(data, np.repeat(np.arange(len(data)), settings.n)), policy_version=context.step - 1 - int(stale.any())
        )
        lengths = [sum(completion.mask) for completion in done]
        rows = with_rows(
            data,
            sample=samples,
            is_oracle_row=[False] * len(done),
            truncated=[completion.truncated for completion in done],
            response_text=reply_texts(done, context.files),
            episode=[completion.episode for completion in done],
            response_media=[completion.media for completion in done],
            responses=[completion.ids for completion in done],
            rollout_log_probs=[completion.log_probs for completion in done],
            attention_mask=[[1] * len(completion.ids) for completion in done],
            response_mask=[[0] * len(c.ids) if settings.mask_truncated and c.truncated else c.mask for c in done],
        )
        return rows, _tool_metrics([completion.episode for completion in done if completion.episode]) | {
            "rollout/length_mean": float(np.mean(lengths)),
            "rollout/length_max": float(max(lengths)),
            "rollout/truncated_share": float(np.mean(rows.non_tensor_batch["truncated"])),
            "rollout/empty_share": mean(not text.strip() for text in rows.non_tensor_batch["response_text"]),
            "rollout/prompt_length_mean": float(np.mean([prompt.length for prompt in columns["prompt"]])),
            "rollout/stale_share": float(stale.mean()),
        }


def as_response(reply: Completion, record: Record, files: ModelFiles) -> Response:
    return Response(reply_texts([reply], files)[0], reply.ids, record, reply.episode, reply.truncated)


def reply_texts(completions: Sequence[Completion], files: ModelFiles) -> list[str]:
    return [done.episode.turns[-1].text if done.episode else files.decode([done.ids])[0] for done in completions]


def _tool_metrics(episodes: Sequence[Episode]) -> Metrics:
    if not episodes:
        return {}
    calls = [call for episode in episodes for call in episode.calls]
    return {
        "tools/calls_mean": len(calls) / len(episodes),
        "tools/failed_share": mean(call.failed for call in calls),
        "tools/stopped_share": mean(episode.stopped for episode in episodes),
    }


class AnswerCut(Stage):
    """End each sample with the token that closes its first boxed answer after any thought."""

    def enabled(self) -> bool:
        if self.config.rollout.answer_cut and any(
            example.prompt.is_multi_turn for example in self.context.source.examples
        ):
            raise InputError("rollout.answer_cut would cut episodes short, and these records have tools. Unset it.")
        return self.config.rollout.answer_cut

    def __call__(self, data: DataProto) -> tuple[DataProto, Metrics]:
        decode, rows = self.context.files.decode, token_lists(data)
        kept = list(map(self._through_first_box, rows, data.non_tensor_batch["example"]))
        cut = np.array([len(short) < len(ids) for short, ids in zip(kept, rows, strict=True)])
        real = (
            torch.arange(data.batch["responses"].shape[1]) < torch.tensor([len(ids) for ids in kept])[:, None]
        ).long()
        rescued = torch.from_numpy(cut & data.non_tensor_batch["truncated"])[:, None]  # it did finish its answer
        result = with_columns(
            with_rows(data, response_text=decode(kept)),
            attention_mask=real,
            response_mask=torch.where(rescued, real, data.batch["response_mask"] * real),
            truncated=data.non_tensor_batch["truncated"] & ~cut,
        )
        return result, {"rollout/answer_cut_share": float(cut.mean())}

    def _through_first_box(self, ids: list[int], example: Example) -> list[int]:
        def closes_a_box(length: int) -> bool:
            return bool(boxed_spans(example.record.final(self.context.files.decode([ids[:length]])[0])))

        return ids[: bisect_left(range(len(ids)), True, key=closes_a_box)]


class OracleRows(Stage):
    """Append the oracle of each group that has one as one more response, after all policy rows."""

    def enabled(self) -> bool:
        return self.config.algorithm.oracle

    def __call__(self, data: DataProto) -> tuple[DataProto, Metrics]:
        first_rows = [rows[0] for rows in group_rows(data.non_tensor_batch["uid"]).values()]
        examples = data.non_tensor_batch["example"]
        if not (first_rows := [row for row in first_rows if examples[row].oracle]):
            return data, {"orarl/oracle_share": 0.0}
        share = len(first_rows) / len(set(data.non_tensor_batch["uid"]))
        groups = take(data.select(non_tensor_batch_keys=GROUP_COLUMNS), first_rows)
        groups.batch = None
        oracles = [example.oracle for example in groups.non_tensor_batch["example"]]
        # With no samples beside it, an oracle need not answer their prompt, and starts at its first trained turn.
        prompts, responses, masks = zip(
            *map(_row, groups.non_tensor_batch["prompt"], oracles, repeat(data.batch is None)), strict=True
        )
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
        )
        return (rows if data.batch is None else join([data, rows])), {"orarl/oracle_share": share}


def _row(prompt: Prompt, oracle: Oracle, whole: bool) -> tuple[Prompt, np.ndarray, np.ndarray]:
    """An oracle's prompt, response and mask."""
    mask = np.ones(len(oracle.ids)) if oracle.mask is None else oracle.mask
    if not (whole and oracle.supervised_turns):
        return prompt, oracle.ids, mask
    first, earlier = oracle.supervised_turns[0][0], np.zeros(len(prompt.tokens))
    for start, end in oracle.supervised_turns:
        earlier[start:end] = 1
    shorter = replace(
        prompt,
        tokens=prompt.tokens[:first],
        repeats=prompt.repeats if prompt.repeats is None else prompt.repeats[:first],
    )
    return shorter, np.concatenate([prompt.tokens[first:], oracle.ids]), np.concatenate([earlier[first:], mask])


class Diversity(Stage):
    """Measures how much a group's samples differ."""

    def __call__(self, data: DataProto) -> tuple[DataProto, Metrics]:
        tokens, groups = token_lists(data), group_rows(data.non_tensor_batch["uid"], ~oracle_rows(data))
        for row, episode in enumerate(data.non_tensor_batch.get("episode", ())):
            if episode is not None:  # only what the model wrote
                tokens[row] = data.batch["responses"][row][data.batch["response_mask"][row].bool()].tolist()
        return data, diversity_metrics([[tokens[row] for row in rows] for rows in groups.values()])
