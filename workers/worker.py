"""One rank. It builds its parts and holds them; the controller calls them by their paths, as in `actor.update`."""

from dataclasses import replace
from datetime import timedelta
from operator import attrgetter
from typing import Any

from orarl.models import find_family
from orarl.models.dialogue import Dialogue
from orarl.models.files import ModelFiles
from orarl.models.settings import ModelConfig
from orarl.runtime import redaction
from orarl.runtime.process import Heap
from orarl.workers.actor import Actor
from orarl.workers.backends.device import choose_device, device_name
from orarl.workers.distributed.collectives import Rendezvous
from orarl.workers.flops import FlopsCounter, Usage
from orarl.workers.frozen import FrozenModel, FrozenSource
from orarl.workers.memory.planning import plan_rank
from orarl.workers.model.building import make_policy
from orarl.workers.model.head import Distribution
from orarl.workers.model.padded import PaddedPolicy
from orarl.workers.model.policy import Policy
from orarl.workers.model.probe import PROBE, check_is_causal
from orarl.workers.model.vision import MediaStore, Vision
from orarl.workers.prefills import PrefillCache
from orarl.workers.rollout.engines import ENGINES
from orarl.workers.rollout.episodes import Episodes
from orarl.workers.rollout.interface import EngineSetup
from orarl.workers.rollout.worker import RolloutWorker
from orarl.workers.scorer import Scorer
from orarl.workers.weights import Weights, load_weights
from orarl.workers.weights.storage import Storage
from orarl.workers.weights.sync import WeightSync
from orarl.workers.worker_config import WorkerConfig


class Worker:
    """A rank's parts: weights, media and what generates replies. One that trains has an actor and frozen models."""

    def __init__(self, setup: WorkerConfig, node_ranks: int = 0) -> None:
        """With `node_ranks`, it is one of the ranks that have joined a process group, and of so many on its node."""
        redaction.remember(setup.secrets)
        self.setup, self.sharded, rollout = setup, node_ranks > 0, setup.rollout
        self.files, self.device = ModelFiles(setup.folder, setup.model), choose_device()
        self.distribution = Distribution(
            rollout.temperature, rollout.top_p, self.files.banned_ids, max(0, rollout.top_k)
        )
        self.media = MediaStore(setup.media.feature_cache_gb * 1e9)
        self.stores, self.heap = [self.media], Heap()
        engine = ENGINES[rollout.name]
        engine.check(self.files.config, setup.model.dtype)
        self.memory = plan_rank(setup, self.files, node_ranks)
        job = self.memory.estimate.job

        self.weights = self._load(setup.folder, setup.model, setup.objective is not None, self.files, self.media)
        self.meter = FlopsCounter(job.shape, job.backend, self.device, self.weights.dtype)
        self.prefills = PrefillCache(self.weights, self.memory.kept_tokens)
        self.frozen = {name: self._frozen(source) for name, source in setup.frozen.items()}
        if setup.objective is not None:
            self.actor = Actor(
                *(
                    self.weights,
                    self.distribution,
                    setup.actor,
                    setup.objective,
                    self.prefills,
                    self.meter,
                    self.memory,
                ),
                exact_entropy=setup.exact_entropy,
                other_sampler=not engine.is_actor or setup.workers.sampler_ranks > 0,
            )
            following = {name: self.frozen[name].scorer.weights for name, own in setup.frozen.items() if own.follows}
            self.storage = Storage(self.weights, self.actor.optimizer, following, self.files, setup.template_kwargs)

        given = EngineSetup(
            *(self.weights, self.prefills, self.files, rollout, self.memory),
            *(setup.max_tokens, setup.seed, setup.model.trust_remote_code),
        )
        dialogue = Dialogue(self.files, self.files.turn_format(setup.template_kwargs))
        episodes = Episodes(setup.tools, dialogue, setup.env, setup.media)
        self.replier = RolloutWorker(
            engine(given), episodes, self.media, self.distribution, self.files.eos_ids, rollout.stop, self.meter
        )

    def _load(
        self, folder: str, settings: ModelConfig, trainable: bool, files: ModelFiles, media: MediaStore
    ) -> Weights:
        held = self.memory.estimate

        def policy_of(model: Any) -> Policy:
            options = {"share_prefix": self.setup.actor.share_prefix, "checkpointing": held.checkpointing}
            policy = make_policy(model, find_family(model.config, settings.family), held.job.backend, **options)
            if files.vision is not None:
                policy.vision = Vision(model, files.vision, media, frozen=not settings.train_vision)
            return policy

        placing: Any = {"shards": held.shards * self.sharded, "cpu_offload": held.offload}
        weights = load_weights(folder, settings, policy_of, trainable=trainable, seed=self.setup.seed, **placing)
        if isinstance(weights.policy, PaddedPolicy) and not files.family.can_share_prefix(files.config):
            with weights.gathered():
                check_is_causal(weights.policy, files.codec.encode([PROBE])[0].tolist(), weights.dtype, settings.path)
        return weights

    def _frozen(self, source: FrozenSource) -> FrozenModel:
        files, media, weights = self.files, self.media, self.weights
        if (
            source.folder is not None and source.settings != self.setup.model
        ):  # another model, with a head and a tower of its own
            files, media = ModelFiles(source.folder, source.settings), MediaStore(0)
            self.stores.append(media)
        if source.folder is not None:
            weights = self._load(source.folder, source.settings, source.follows, files, media)
        distribution = replace(self.distribution, banned=files.banned_ids)
        return FrozenModel(Scorer(weights, distribution, self.memory.budget), self.weights)

    def call(self, path: Any, *arguments: Any) -> Any:
        """`path` leads to a part's method, through the name of a frozen model if need be; or is a function of this."""
        if callable(path):
            return path(self, *arguments)
        name, _, method = path.partition(".")
        return (getattr(self.frozen[name], method) if name in self.frozen else attrgetter(path)(self))(*arguments)

    def connect(self, meeting: Rendezvous, samplers: int) -> None:
        """Join the ranks that train to those that only sample."""
        timeout = timedelta(seconds=self.setup.workers.timeout_s)
        self.link = WeightSync(self.weights, meeting, samplers, self.setup.objective is not None, timeout)

    def describe(self) -> str:
        precision = str(self.weights.dtype).removeprefix("torch.") + ", with 4-bit weights" * bool(
            self.setup.model.quantize
        )
        text = f"{device_name(self.device)}, in {precision}, with the backend {self.weights.policy.backend}"
        importance = self.setup.objective and self.actor.importance
        return f"{text} and importance weights {importance}" if importance else text

    def end_step(self) -> Usage:
        """Let go of what sampling kept for the update."""
        for store in self.stores:
            store.end_step()
        self.prefills.clear()
        self.meter.note_peak(self.replier.engine.unmapped)
        self.heap.end_step()
        return self.meter.take()
