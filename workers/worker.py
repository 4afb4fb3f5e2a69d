"""One rank: the weights, the rollout engine and, on a rank that trains, the actor and the frozen models."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from orarl import redaction
from orarl.algorithm.objective import Objective
from orarl.batch import Metrics
from orarl.models import find_family
from orarl.models.dialogue import Dialogue
from orarl.models.files import ModelFiles
from orarl.models.settings import ModelConfig
from orarl.runtime.heap import HeapTrimmer
from orarl.tasks.video.mask_metrics import MaskOverlap
from orarl.types import Media
from orarl.workers.actor import Actor
from orarl.workers.backends.device import choose_device, compute_dtype, device_name
from orarl.workers.collectives import Rendezvous
from orarl.workers.dispatch import AllRanks, RankZeroResult, SharePerRank, Stream, StreamPerRank
from orarl.workers.flops import FlopsCounter, Usage
from orarl.workers.frozen import FrozenModel, FrozenSource
from orarl.workers.model.building import make_policy
from orarl.workers.model.head import Distribution, Scores
from orarl.workers.model.padded import PaddedPolicy
from orarl.workers.model.policy import Policy
from orarl.workers.model.probe import PROBE, check_is_causal
from orarl.workers.model.vision import MediaStore, Vision
from orarl.workers.planning import plan_rank
from orarl.workers.prefills import PrefillCache
from orarl.workers.rollout.engines import ENGINES
from orarl.workers.rollout.interface import Completion, EngineSetup, Request
from orarl.workers.rollout.players import make_episodes
from orarl.workers.rollout_worker import RolloutWorker
from orarl.workers.scorer import Scorer
from orarl.workers.segmenter import SegmentationJob, Segmenter
from orarl.workers.weights import Weights, load_weights
from orarl.workers.weights.storage import Storage
from orarl.workers.weights.sync import WeightSync
from orarl.workers.worker_config import WorkerConfig

if TYPE_CHECKING:
    from verl import DataProto


class Worker:
    """The parts of one rank. The controller calls the decorated methods, through a `WorkerGroup`."""

    def __init__(self, config: WorkerConfig, node_ranks: int = 0) -> None:
        """Plan the rank's memory, and load its models.

        Under Ray, the process group must exist already, and `node_ranks` is the number of ranks on this node.
        With `node_ranks=0`, the worker is alone and its weights are not sharded.
        """
        redaction.register_secrets(config.secrets)
        self.config = config
        self.sharded = node_ranks > 0
        self.files = ModelFiles(config.folder, config.model)
        self.device = choose_device()
        self.distribution = Distribution(
            temperature=config.rollout.temperature,
            top_p=config.rollout.top_p,
            banned=self.files.banned_ids,
            top_k=max(0, config.rollout.top_k),
        )
        self.media = MediaStore(config.media.feature_cache_gb * 1e9)
        self.media_stores = [self.media]  # a teacher adds another
        self.heap = HeapTrimmer()

        # This refuses a job that cannot run, so it comes before any weights are loaded.
        self.memory = plan_rank(config, self.files, node_ranks)

        self.weights = self._load_weights(config.folder, config.model, self.files, self.media, trainable=config.trains)
        job = self.memory.estimate.job
        self.flops = FlopsCounter(job.shape, job.backend, self.device, self.weights.dtype)
        self.prefills = PrefillCache(self.weights, self.memory.kept_tokens)
        self.frozen = {name: self._build_frozen_model(source) for name, source in config.frozen.items()}
        if config.objective is not None:
            self.actor = self._build_actor(config.objective)
            self.storage = self._build_storage()
        self.rollout = self._build_rollout_worker()

    # Rollout

    @StreamPerRank
    def generate(
        self, requests: Sequence[Request], max_new_tokens: int, *, greedy: bool, for_update: bool, max_rows: int | None
    ) -> Stream[list[tuple[int, Completion]]]:
        """Yield the completions as they end, each with the index of its request."""
        yield from self.rollout.stream(
            requests, max_new_tokens, greedy=greedy, for_update=for_update, max_rows=max_rows
        )

    @SharePerRank
    def load_media(self, media: Sequence[Media]) -> dict[Media, str]:
        """Decode these images and videos, and return the reason for each one that failed."""
        return self.media.load(media)

    @SharePerRank
    def prefetch_media(self, media: Sequence[Media]) -> None:
        """Start to decode the next step's images and videos in the background."""
        self.media.prefetch(media)

    @SharePerRank
    def segment(self, jobs: Sequence[SegmentationJob], folder: str) -> list[MaskOverlap]:
        """Load the SAM2 model in `folder`, and score each job's masks against its record's."""
        segmenter = Segmenter(folder, self.device)
        return [segmenter(hints, record) for hints, record in jobs]

    # Training

    @SharePerRank
    def log_probs(self, data: DataProto, entropy: bool) -> Scores:
        """Return the actor's log-probs of these rows, without gradient. With `entropy`, the entropy is exact."""
        return self.actor.log_probs(data, entropy)

    @SharePerRank
    def frozen_log_probs(self, data: DataProto, name: str) -> Tensor:  # [B, R]
        """Return a frozen model's log-probs of these rows."""
        return self.frozen[name].log_probs(data)

    @SharePerRank
    def update(self, data: DataProto, lr: float) -> Metrics:
        """Take one optimiser step, together with the other ranks."""
        return self.actor.update(data, lr)

    @AllRanks
    def set_objective(self, objective: Objective) -> None:
        """Minimise this objective in all later updates."""
        self.actor.set_objective(objective)

    @AllRanks
    def reset_optimizer(self) -> None:
        """Zero the optimiser's moments and its count of steps."""
        self.actor.optimizer.reset()

    @RankZeroResult
    def ema_update(self, name: str, decay: float) -> float:
        """Move a frozen model toward the actor, and return the share of its weights that moved."""
        return self.frozen[name].ema_update(decay)

    @AllRanks
    def end_step(self) -> Usage:
        """Free what the rollout kept for the update, and return what this rank did in the step."""
        for store in self.media_stores:
            store.end_step()
        self.prefills.clear()
        self.flops.note_peak(self.rollout.engine.released_bytes)
        self.heap.end_step()
        return self.flops.take()

    # Checkpoints and exports

    @AllRanks
    def save_checkpoint(self, folder: Path) -> None:
        """Write this rank's shards of the trained weights and of the optimiser's state."""
        self.storage.save(folder)

    @RankZeroResult
    def load_checkpoint(self, folder: Path) -> list[str]:
        """Restore what `save_checkpoint` wrote, and return the names of the frozen models that it lacks."""
        return self.storage.load(folder)

    @AllRanks
    def export(self, model_folder: Path, adapter_folder: Path) -> None:
        """Write a plain transformers model, and the LoRA adapter if there is one."""
        self.storage.export(model_folder, adapter_folder)

    @AllRanks
    def weights_version(self) -> int:
        """Return a number that grows whenever anything that a checkpoint holds starts to change."""
        return self.storage.version()

    # Weight sync with the ranks that only sample

    @AllRanks
    def connect(self, rendezvous: Rendezvous, sampler_ranks: int) -> None:
        """Join the process group that links the ranks that train to those that only sample."""
        timeout = timedelta(seconds=self.config.workers.timeout_s)
        self.weight_sync = WeightSync(
            self.weights, rendezvous, sampler_ranks=sampler_ranks, sends=self.config.trains, timeout=timeout
        )

    @RankZeroResult
    def trainable_names(self) -> list[str]:
        """Return the names of the weights that training changes. With LoRA, those are the adapters."""
        return list(self.weights.trainable)

    @AllRanks
    def send_weights(self, names: Sequence[str]) -> None:
        """Send these weights to the ranks that are calling `receive_weights`."""
        self.weight_sync.send(names)

    @AllRanks
    def receive_weights(self, names: Sequence[str]) -> None:
        """Replace these weights with those of the ranks that are calling `send_weights`."""
        self.weight_sync.receive(names)

    # Descriptions

    @RankZeroResult
    def compute_dtype(self) -> str:
        """Return the name of the dtype that the model computes in, such as "float32"."""
        return str(self.weights.dtype).removeprefix("torch.")

    @RankZeroResult
    def describe(self) -> str:
        """Describe the device, the precision and the backend, for the log."""
        precision = self.compute_dtype()
        if self.config.model.quantize:
            precision += ", with 4-bit weights"
        text = f"{device_name(self.device)}, in {precision}, with the backend {self.weights.policy.backend}"
        if self.config.trains and self.actor.importance:
            text += f" and importance weights {self.actor.importance}"
        return text

    @RankZeroResult
    def describe_engine(self) -> str:
        """Name the engine that generates, for the log."""
        return str(self.rollout.engine)

    @RankZeroResult
    def describe_memory(self) -> str:
        """Describe the memory plan, for the log."""
        return str(self.memory)

    def close(self) -> None:
        """Stop the engine, and the processes of tools and environments."""
        self.rollout.close()

    # Construction

    def _load_weights(
        self, folder: str, settings: ModelConfig, files: ModelFiles, media: MediaStore, *, trainable: bool
    ) -> Weights:
        estimate = self.memory.estimate

        def build_policy(model: Any) -> Policy:
            policy = make_policy(
                model,
                find_family(model.config, settings.family),
                estimate.job.backend,
                share_prefix=self.config.actor.share_prefix,
                checkpointing=estimate.checkpointing,
            )
            if files.vision is not None:
                policy.vision = Vision(model, files.vision, media, frozen=not settings.train_vision)
            return policy

        weights = load_weights(
            folder,
            settings,
            build_policy,
            dtype=compute_dtype(settings.dtype, files.config),
            trainable=trainable,
            seed=self.config.seed,
            shards=estimate.shards if self.sharded else 0,
            cpu_offload=estimate.offload,
        )
        # The padded path takes any architecture, so an unknown one must show that it cannot see later tokens.
        if isinstance(weights.policy, PaddedPolicy) and not files.family.can_share_prefix(files.config):
            probe_ids = files.codec.encode([PROBE])[0].tolist()
            with weights.gathered():
                check_is_causal(weights.policy, probe_ids, weights.dtype, settings.path)
        return weights

    def _build_frozen_model(self, source: FrozenSource) -> FrozenModel:
        files = self.files
        if source.folder is None:  # the actor, with its adapters off
            weights = self.weights
        elif source.settings == self.config.model:  # a second copy of the actor's starting model
            weights = self._load_weights(source.folder, source.settings, files, self.media, trainable=source.follows)
        else:  # another model, whose vocabulary and vision features differ from the actor's
            files = ModelFiles(source.folder, source.settings)
            media = MediaStore(0)
            self.media_stores.append(media)
            weights = self._load_weights(source.folder, source.settings, files, media, trainable=source.follows)
        distribution = replace(self.distribution, banned=files.banned_ids)
        return FrozenModel(Scorer(weights, distribution, self.memory.budget), self.weights)

    def _build_actor(self, objective: Objective) -> Actor:
        config = self.config
        return Actor(
            weights=self.weights,
            distribution=self.distribution,
            settings=config.actor,
            objective=objective,
            prefills=self.prefills,
            flops=self.flops,
            memory=self.memory,
            exact_entropy=config.exact_entropy,
            samples_itself=ENGINES[self.memory.engine].is_actor and not config.max_staleness,
        )

    def _build_storage(self) -> Storage:
        moving = [name for name, source in self.config.frozen.items() if source.follows]
        return Storage(
            weights=self.weights,
            optimizer=self.actor.optimizer,
            ema_models={name: self.frozen[name].scorer.weights for name in moving},
            files=self.files,
            template_kwargs=self.config.template_kwargs,
        )

    def _build_rollout_worker(self) -> RolloutWorker:
        config = self.config
        engine_setup = EngineSetup(
            weights=self.weights,
            prefills=self.prefills,
            files=self.files,
            settings=config.rollout,
            memory=self.memory,
            max_tokens=config.max_tokens,
            seed=config.seed,
            trust_remote_code=config.model.trust_remote_code,
        )
        dialogue = Dialogue(self.files, self.files.turn_format(config.template_kwargs))
        episodes = make_episodes(config.tools, dialogue, config.env, config.media)
        return RolloutWorker(
            engine=ENGINES[self.memory.engine](engine_setup),
            episodes=episodes,
            media=self.media,
            distribution=self.distribution,
            eos_ids=self.files.eos_ids,
            stop=config.rollout.stop,
            flops_counter=self.flops,
        )
