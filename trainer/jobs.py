"""Training and evaluation from a checked config: build the parts, cheapest check first, and free them afterwards."""

import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from orarl import atomic
from orarl.config.checks import check_world_size
from orarl.config.schema import Config
from orarl.data import timelines
from orarl.data.model_files import ModelFiles, locate
from orarl.data.samplers import build_sampler
from orarl.data.types import Example, Record
from orarl.errors import InputError
from orarl.tasks import get_task
from orarl.trainer.dataset import ExampleBuilder, read_records
from orarl.trainer.identity import check_unchanged, run_identity
from orarl.trainer.loop import SERVING_FILE, Loop
from orarl.trainer.run_folder import RunFolder
from orarl.trainer.schedule import planned_steps
from orarl.trainer.stage import Context
from orarl.trainer.step import Step
from orarl.trainer.validation import Prediction, Validator, benchmark_metrics, split_by, summarise, validation_tokens
from orarl.workers import ray_cluster
from orarl.workers.group import LocalGroup, WorkerGroup
from orarl.workers.model.loading import load_model
from orarl.workers.rewards.pool import RewardPool
from orarl.workers.worker import Setup

logger = logging.getLogger(__name__)
EVALUATION_FORMAT = 1


def train(config: Config) -> RunFolder:
    run = RunFolder(Path(str(config.trainer.output_dir)))
    with ExitStack() as stack:
        records, val_records = read_records(config, "train"), read_records(config, "val")
        rewards, files = stack.enter_context(_scoring(config, [*records, *val_records]))
        builder = ExampleBuilder(config, files, rewards)
        training, validation = builder.training(records), builder.validation(val_records, validation_tokens(config))
        logger.info(training.report())

        sampler = build_sampler(config, [example.record for example in training.examples])
        context = Context(config, files, rewards, training.examples, sampler)
        identity = run_identity(config, files.folder, training.fingerprint())
        loop = Loop(Step(context), run, planned_steps(config, len(training.examples)), identity)
        stack.enter_context(run.claimed())
        if (state := run.checkpoints.newest_sound()) is not None:
            check_unchanged(state["identity"], identity, run.path)
            loop.restore(state)
        run.write_config(config)
        dropped = [{"reason": reason, "row": row} for reason, rows in training.dropped.items() for row in rows]
        atomic.write_lines(run.path / "dropped_rows.jsonl", dropped)

        context.workers = stack.enter_context(_workers(config, files, [*training.examples, *validation], train=True))
        loop.fit(Validator(config, validation, files, rewards, context.workers) if validation else None)
    return run


def evaluate(config: Config) -> dict[str, Any]:
    """Write `evaluation.json` and `predictions.jsonl`, and return the first."""
    records, folder = read_records(config, "val"), Path(str(config.trainer.output_dir))
    if not records:
        raise InputError("data.val_files is not set. Name the file to evaluate on.")
    serving = Path(config.model.path) / SERVING_FILE
    if config.rollout.max_new_tokens is None and serving.is_file():  # so that it scores what its validation scored
        config.rollout.max_new_tokens = json.loads(serving.read_bytes())["max_new_tokens"]
    with _scoring(config, records) as (rewards, files):
        examples = ExampleBuilder(config, files, rewards).validation(records, validation_tokens(config))
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"trainer.output_dir={folder} cannot be written: {error}. Choose another.") from error
        with _workers(config, files, examples, train=False) as workers:
            predictions, metrics = Validator(config, examples, files, rewards, workers)()

    def table(part: Sequence[Prediction]) -> dict[str, Any]:
        return {**summarise(part), "benchmark": benchmark_metrics(part)}

    result = {"format": EVALUATION_FORMAT, "model": config.model.path, **table(predictions)}
    result["failures"] = metrics["val/failures"]
    for name, attribute in (("tasks", "task"), ("sources", "source")):
        result[name] = {key: table(part) for key, part in split_by(predictions, attribute).items()}
    atomic.write_lines(folder / "predictions.jsonl", (prediction.as_json() for prediction in predictions))
    atomic.write_text(folder / "evaluation.json", atomic.to_json(result, indent=1))
    return result


@contextmanager
def _scoring(config: Config, records: Sequence[Record]) -> Iterator[tuple[RewardPool, ModelFiles]]:
    if config.workers.name == "ray" and config.workers.address is None:
        ray_cluster.require_token()
    if config.rollout.max_new_tokens is None:
        own_data = config.data.train_files or config.data.val_files
        by_task = max(get_task(task).max_new_tokens for task in {record.task for record in records})
        config.rollout.max_new_tokens = by_task if own_data else timelines.MAX_NEW_TOKENS
    with closing(RewardPool(config.reward)) as rewards:
        rewards.check(records)
        files = ModelFiles(locate(config.model), config.model)
        if files.family and config.rollout.name == "vllm":
            raise InputError(
                f"rollout=vllm cannot run vision models such as {config.model.path}. Use rollout=transformers."
            )
        if config.model.freeze or config.model.lora_targets:
            load_model(files.folder, config.model, weights=False)  # a wrong module name fails on the shapes alone
        yield rewards, files


@contextmanager
def _workers(config: Config, files: ModelFiles, examples: Sequence[Example], train: bool) -> Iterator[WorkerGroup]:
    longest = max(len(example.prompt.ids) for example in examples) + max(
        config.max_new_tokens, validation_tokens(config)
    )
    setup = Setup(config, str(Path(files.folder).absolute()), int(min(longest + 1, files.context)), train)
    if config.workers.name == "local":
        with closing(LocalGroup(setup)) as group:
            yield group
        return
    with ray_cluster.connect(config.workers) as placement:
        check_world_size(config, sum(placement.ranks_per_node), train)
        from orarl.workers.ray_group import RayGroup

        with closing(RayGroup(setup, placement)) as ranks:
            yield ranks
