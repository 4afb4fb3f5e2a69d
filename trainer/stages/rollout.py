"""Stages that make a batch's rows: samples and oracles."""

from __future__ import annotations

from bisect import bisect_left
from typing import TYPE_CHECKING

import numpy as np
import torch

from orarl.algorithm.diversity import diversity_metrics
from orarl.algorithm.groups import group_rows
from orarl.batch import Metrics, join, oracle_rows, take, token_lists, with_columns, with_rows
from orarl.tasks.math import boxed_spans
from orarl.trainer.stage import Stage
from orarl.workers.rollout.interface import Request

if TYPE_CHECKING:
    from verl import DataProto

GROUP_COLUMNS = ("uid", "draw", "example", "prompt", "ground_truth", "rank")


class Rollout(Stage):
    def __call__(self, data: DataProto) -> tuple[DataProto, Metrics]:
        context, settings = self.context, self.config.rollout
        samples = np.tile(np.arange(settings.n), len(data)).tolist()
        data = take(data, np.repeat(np.arange(len(data)), settings.n))
        columns = data.non_tensor_batch
        requests = [
            Request(uid, prompt, (self.config.trainer.seed, context.step, int(draw), sample))
            for uid, prompt, draw, sample in zip(
                columns["uid"], columns["prompt"], columns["draw"], samples, strict=True
            )
        ]
        done = context.workers.generate(requests, columns["rank"], self.config.max_new_tokens, for_update=True)
        lengths = [len(completion.ids) for completion in done]
        rows = with_rows(
            data,
            sample=samples,
            is_oracle_row=[False] * len(done),
            truncated=[completion.truncated for completion in done],
            response_text=context.files.decode([completion.ids for completion in done]),
            responses=[completion.ids for completion in done],
            rollout_log_probs=[completion.log_probs for completion in done],
            attention_mask=[[1] * length for length in lengths],
            response_mask=[[int(not (settings.mask_truncated and c.truncated))] * len(c.ids) for c in done],
        )
        return rows, {
            "rollout/length_mean": float(np.mean(lengths)),
            "rollout/length_max": float(max(lengths)),
            "rollout/truncated_share": float(np.mean(rows.non_tensor_batch["truncated"])),
            "rollout/prompt_length_mean": float(np.mean([len(request.prompt.ids) for request in requests])),
        }


class AnswerCut(Stage):
    """End each sample with the token that closes its first boxed answer."""

    def enabled(self) -> bool:
        return self.config.rollout.answer_cut

    def __call__(self, data: DataProto) -> tuple[DataProto, Metrics]:
        decode, rows = self.context.files.decode, token_lists(data)
        kept = [self._through_first_box(ids) for ids in rows]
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

    def _through_first_box(self, ids: list[int]) -> list[int]:
        def closes_a_box(length: int) -> bool:
            return bool(boxed_spans(self.context.files.decode([ids[:length]])[0]))

        return ids[: bisect_left(range(len(ids)), True, key=closes_a_box)]


class OracleRows(Stage):
    """Append each group's label as one more response, after all policy rows."""

    def enabled(self) -> bool:
        return self.config.algorithm.oracle

    def __call__(self, data: DataProto) -> tuple[DataProto, Metrics]:
        first_rows = [rows[0] for rows in group_rows(data.non_tensor_batch["uid"]).values()]
        groups = take(data.select(non_tensor_batch_keys=GROUP_COLUMNS), first_rows)
        groups.batch = None
        oracles = [example.oracle for example in groups.non_tensor_batch["example"]]
        masks = [np.ones(len(oracle.ids)) for oracle in oracles]
        rows = with_rows(
            groups,
            sample=[-1] * len(oracles),
            is_oracle_row=[True] * len(oracles),
            truncated=[False] * len(oracles),
            response_text=[oracle.text for oracle in oracles],
            responses=[oracle.ids for oracle in oracles],
            attention_mask=masks,
            response_mask=masks,
        )
        return (rows if data.batch is None else join([data, rows])), {}


class Diversity(Stage):
    def __call__(self, data: DataProto) -> tuple[DataProto, Metrics]:
        tokens, groups = token_lists(data), group_rows(data.non_tensor_batch["uid"], ~oracle_rows(data))
        return data, diversity_metrics([[tokens[row] for row in rows] for rows in groups.values()])
