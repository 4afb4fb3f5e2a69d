"""One rank: an actor, a rollout engine and, if the method needs one, a reference policy."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from orarl import redaction
from orarl.batch import Metrics
from orarl.config.schema import Config
from orarl.data.model_files import ModelFiles
from orarl.data.types import Media, Record
from orarl.tasks.mask_metrics import Overlap
from orarl.tasks.segmentation import Hints
from orarl.tools.dialogue import Dialogue
from orarl.workers import storage
from orarl.workers.actor import Actor, Scorer
from orarl.workers.model.device import choose_device, compute_dtype, device_name
from orarl.workers.model.head import Distribution, Scores
from orarl.workers.model.loading import load_model, make_policy
from orarl.workers.model.vision import MediaStore, Vision
from orarl.workers.model.weights import ShardedWeights, Weights
from orarl.workers.reference import Reference
from orarl.workers.rollout.episodes import Episodes
from orarl.workers.rollout.interface import Completion, Engine, Request, Sampling
from orarl.workers.rollout.transformers_engine import TransformersEngine
from orarl.workers.rollout.vllm_engine import VllmEngine, prepare_vllm
from orarl.workers.segmenter import Segmenter

if TYPE_CHECKING:
    from verl import DataProto


@dataclass(frozen=True)
class Setup:
    """All that a rank needs in order to start."""

    config: Config
    folder: str  # the model's files
    max_tokens: int  # the longest prompt with its response
    train: bool = True


class Worker:
    def __init__(self, setup: Setup, sharded: bool = False) -> None:
        self.setup, self.config, self.sharded = setup, setup.config, sharded
        config = setup.config
        redaction.learn(config.reward.kwargs)  # a tool may use the same key
        self.files = ModelFiles(setup.folder, config.model)
        self.distribution = Distribution(config.rollout.temperature, config.rollout.top_p, self.files.banned_ids)
        self.media = MediaStore(config.media.feature_cache_gb * 1e9)
        self.episodes = Episodes(config.tools, Dialogue(self.files, config.data.template_kwargs))
        if config.rollout.name == "vllm":
            prepare_vllm(config, self.files.config)
        self.weights = self._load(trainable=setup.train)
        self.version, self.engine_version = 0, -1  # of the actor's weights, and of those that the engine has
        self.reference: Reference | None = None
        self.follows = 0  # of the reference after the actor
        if setup.train:
            self.actor = Actor(self.weights, config, self.distribution)
            if config.needs_reference:
                weights = self.weights if config.model.lora_rank else self._load(trainable=config.reference.ema)
                self.reference = Reference(Scorer(weights, config, self.distribution), self.weights)
        self.engine: Engine = (
            VllmEngine(self.weights, config, setup.folder, setup.max_tokens)
            if config.rollout.name == "vllm"
            else TransformersEngine(self.weights, config, self.files.tokenizer.decode)
        )

    def _load(self, trainable: bool) -> Weights:
        config = self.config
        first = not self.sharded or torch.distributed.get_rank() == 0
        model = load_model(self.setup.folder, config.model, weights=first, seed=config.trainer.seed)
        if not trainable:
            model.requires_grad_(False)
        policy = make_policy(
            model, share_prefix=config.actor.share_prefix, checkpointing=config.actor.gradient_checkpointing
        )
        if self.files.family is not None:  # a frozen tower is the same in actor and reference, so they share features
            policy.vision = Vision(model, self.files.family, self.media, frozen=not config.model.train_vision)
        device, dtype = choose_device(), compute_dtype(config.model.dtype)
        if self.sharded:
            return ShardedWeights(policy, device, dtype, config.workers.cpu_offload)
        return Weights(policy, device, dtype)

    def describe(self) -> str:
        text = f"{device_name(self.weights.policy.device)}, in {str(self.weights.dtype).removeprefix('torch.')}"
        cap = self.setup.train and "rollout" in self.config.algorithm.collect and self.actor.importance_cap
        return f"{text}, with importance weights of up to {cap:g}" if cap else text

    def generate(
        self, requests: Sequence[Request], max_new_tokens: int, greedy: bool = False, for_update: bool = False
    ) -> list[Completion]:
        if self.engine_version != self.version:
            self.engine.load_weights(self.weights.named_tensors())
            self.engine_version = self.version
        sampling = Sampling(max_new_tokens, self.distribution, self.files.eos_ids, (*self.config.rollout.stop,), greedy)
        with self.engine.awake(requests, for_update):
            completions = self.episodes.play(
                requests, max_new_tokens, lambda turn: self.engine.generate(turn, sampling)
            )
        if not for_update:
            self.media.end_step()
        return completions

    def load_media(self, media: Sequence[Media]) -> dict[Media, str]:
        return self.media.load(media)

    def prefetch_media(self, media: Sequence[Media]) -> None:
        self.media.prefetch(media)

    def segment(self, jobs: Sequence[tuple[Hints | None, Record]], folder: str) -> list[Overlap]:
        segmenter = Segmenter(folder, self.weights.policy.device)
        return [segmenter(hints, record) for hints, record in jobs]

    def log_probs(self, data: DataProto, entropy: bool) -> Scores:
        return self.actor.log_probs(data, entropy)

    def ref_log_probs(self, data: DataProto) -> Tensor:
        assert self.reference is not None
        return self.reference.log_probs(data)

    def update(self, data: DataProto, lr: float) -> Metrics:
        self.version += 1
        return self.actor.update(data, lr, self.engine.prefills if isinstance(self.engine, TransformersEngine) else ())

    def end_step(self) -> None:
        """Let go of what sampling kept for the update."""
        self.media.end_step()
        if isinstance(self.engine, TransformersEngine):
            self.engine.prefills = []

    def share_weights(self) -> dict[str, Tensor]:
        """On rank 0, the plain model's weights."""
        return {name: tensor.cpu() for name, tensor in self.weights.named_tensors() if self.weights.rank == 0}

    def take_weights(self, tensors: dict[str, Tensor]) -> None:
        assert isinstance(self.weights, ShardedWeights)
        self.weights.receive(tensors)
        self.version += 1

    def follow_actor(self, decay: float) -> float:
        assert self.reference is not None
        self.follows += 1
        return self.reference.follow(decay)

    def changes(self) -> int:
        """Grows whenever what a checkpoint holds begins to change."""
        return self.actor.optimizer.begun + self.follows

    def save(self, folder: Path) -> None:
        storage.save_tensors(self._state(), folder, self.sharded)

    def load(self, folder: Path) -> None:
        storage.load_tensors(self._state(), folder, self.sharded)
        self.version += 1
        self.weights.publish()
        if self.reference is not None:
            self.reference.scorer.weights.publish()

    def _state(self) -> dict[str, Any]:
        """What training changes. Frozen weights come from `model.path` again."""
        owners = {"model": self.weights}
        if self.reference is not None and not self.reference.is_actor:
            owners["reference"] = self.reference.scorer.weights
        state = {key: {name: p.detach() for name, p in weights.trainable.items()} for key, weights in owners.items()}
        return {key: tensors for key, tensors in state.items() if tensors} | {
            "optimizer": self.actor.optimizer.state_dict()
        }

    def export(self, folder: Path, adapter_folder: Path) -> None:
        with storage.system_errors():
            storage.export_model(self.weights, folder, adapter_folder)
            if self.weights.rank == 0:
                self.files.save(folder, self.config.data.template_kwargs)

    def close(self) -> None:
        self.episodes.toolbox.close()
        if isinstance(self.engine, VllmEngine):
            self.engine.close()
