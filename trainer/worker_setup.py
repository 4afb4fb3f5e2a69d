"""Tell the workers what a job asks of them: its settings, its frozen models, and the sizes to plan memory for."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

from orarl import redaction
from orarl.config.checks import check_world_size
from orarl.config.schema import Config
from orarl.errors import InputError
from orarl.models.files import ModelFiles
from orarl.models.hub import locate
from orarl.trainer.hardware import choose_workers
from orarl.trainer.phase import Phase
from orarl.trainer.run.folder import RunFolder
from orarl.trainer.stage import REFERENCE, TEACHER
from orarl.types import Example, Oracle
from orarl.workers.frozen import FrozenSource
from orarl.workers.launch import Workers, start_workers
from orarl.workers.memory.estimate import Workload
from orarl.workers.worker_config import WorkerConfig

RESPONSES_PER_CARD = 1024


def start_job_workers(config: Config, worker_config: WorkerConfig) -> AbstractContextManager[Workers]:
    """Start the workers, once the settings are known to fit the number of ranks."""
    return start_workers(worker_config, lambda world_size: check_world_size(config, world_size, worker_config.trains))


def generation_config(
    config: Config, files: ModelFiles, examples: Sequence[Example], token_limits: Mapping[str, int], responses: int = 0
) -> WorkerConfig:
    """Configure workers that only generate, for these examples and these token limits by task.

    `responses` is how many the job generates in all. A few do not repay the start of vLLM, or of further ranks.
    """
    source_limits = [source.max_new_tokens or 0 for source in config.data.source_settings("train", "val")]
    longest_response = max([config.rollout.token_limit, *token_limits.values(), *source_limits])
    longest_prompt = max(example.prompt.length for example in examples)
    workload = Workload(
        longest_prompt,
        longest_response,
        (longest_prompt, longest_response),
        media=_most_media_features(examples, files),
        tools=any(example.prompt.is_multi_turn for example in examples),
        responses=responses,
    )
    return WorkerConfig(
        folder=str(Path(files.folder).absolute()),
        model=config.model,
        actor=config.actor,
        rollout=config.rollout,
        tools=config.tools,
        env=config.env,
        media=config.media,
        workers=choose_workers(config, max_cards=1 + responses // RESPONSES_PER_CARD),
        memory=config.memory,
        workload=workload,
        template_kwargs=config.data.template_kwargs,
        seed=config.trainer.seed,
        max_tokens=int(min(longest_prompt + longest_response + 1, files.context)),
        exact_entropy=config.entropy.mode == "exact",
        secrets=redaction.known_secrets(),
    )


def training_config(generation: WorkerConfig, phase: Phase) -> WorkerConfig:
    """Configure workers that also train, up to and including this phase."""
    return replace(
        generation,
        workload=_training_workload(generation.workload, phase),
        objective=phase.context.objective,
        max_staleness=phase.config.max_staleness,
        frozen=_frozen_models(generation, phase),
    )


def _most_media_features(examples: Sequence[Example], files: ModelFiles) -> int:
    by_size = {}
    for example in examples:
        for media in example.prompt.media:
            by_size[media.kind, media.size, len(media.times)] = media
    return max((files.vision.feature_count(media) for media in by_size.values()), default=0)


def _training_workload(generation: Workload, phase: Phase) -> Workload:
    loader = phase.loader
    algorithm = phase.config.algorithm
    oracle_lengths = [_trained_tokens(example.oracle) for example in loader.examples if example.oracle]
    samples = loader.samples_per_prompt if algorithm.samples else 0
    longest_sample = loader.longest_response if algorithm.samples else 0
    rows = samples + 1 if algorithm.oracle else samples
    if len(oracle_lengths) == len(loader.examples):  # a group without an oracle goes around selection
        for stage in phase.stages:
            rows = stage.max_rows_per_group(rows)
    return replace(
        generation,
        prompt_tokens=max(example.prompt.length for example in loader.examples),
        response_tokens=max([longest_sample, *oracle_lengths]),
        groups=loader.prompts_per_step,
        samples=samples,
        responses=max(0, phase.last_step - phase.steps_before) * loader.prompts_per_step * samples,
        rows=rows,
        whole_groups=phase.context.objective.whole_groups,
    )


def _trained_tokens(oracle: Oracle) -> int:
    return len(oracle.ids) + sum(end - start for start, end in oracle.supervised_turns)


def _frozen_models(worker: WorkerConfig, phase: Phase) -> dict[str, FrozenSource]:
    config = phase.config
    models = {}
    for name in sorted(phase.models):
        if name == REFERENCE:
            models[name] = _reference(worker, phase)
        elif name == TEACHER and config.teacher.path:
            folder = locate(config.teacher.path, "teacher.path", weights=not config.trainer.dry_run)
            models[name] = FrozenSource(
                str(Path(folder).absolute()), config.model.for_frozen_model(config.teacher.path)
            )
        else:
            raise InputError(
                f"A stage asks for the model {name!r}. There is only {REFERENCE}, and {TEACHER} with teacher.path."
            )
    return models


def _reference(worker: WorkerConfig, phase: Phase) -> FrozenSource:
    run = RunFolder(Path(str(phase.config.trainer.output_dir)))
    moved_in_parent = run.metadata.reference_moved  # a branch keeps its parent's reference
    moves = bool(phase.config.reference.ema or phase.steps_before or moved_in_parent)
    is_actor_without_adapters = worker.model.lora_rank > 0 and not moves and not worker.model.adapter
    return FrozenSource(None if is_actor_without_adapters else worker.folder, worker.model, follows=moves)
