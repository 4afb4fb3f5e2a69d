"""One rank. It builds its parts and holds them; the controller calls them by their paths, as in `actor.update`."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any

from orarl import redaction
from orarl.algorithm.objective import Objective
from orarl.models import find_family
from orarl.models.dialogue import Dialogue
from orarl.models.files import ModelFiles
from orarl.models.settings import ModelConfig
from orarl.tools.settings import ToolsConfig
from orarl.workers.actor import Actor
from orarl.workers.backends import choose_backend
from orarl.workers.backends.device import choose_device, device_name
from orarl.workers.frozen import FrozenModel, FrozenSource
from orarl.workers.model.building import make_policy
from orarl.workers.model.head import Distribution
from orarl.workers.model.policy import Policy
from orarl.workers.model.vision import MediaStore, Vision
from orarl.workers.prefills import PrefillCache
from orarl.workers.rollout.engines import ENGINES
from orarl.workers.rollout.episodes import Episodes
from orarl.workers.rollout.interface import EngineSetup
from orarl.workers.rollout.replier import Replier
from orarl.workers.rollout.settings import RolloutConfig
from orarl.workers.scorer import Scorer
from orarl.workers.settings import ActorConfig, WorkersConfig
from orarl.workers.weights import Weights, load_weights
from orarl.workers.weights.storage import Storage


@dataclass(frozen=True)
class Setup:
    """All that a rank needs in order to start."""

    folder: str  # the model's files
    model: ModelConfig
    actor: ActorConfig
    rollout: RolloutConfig
    tools: ToolsConfig
    workers: WorkersConfig
    template_kwargs: dict[str, Any]
    feature_cache_gb: float
    seed: int
    max_tokens: int  # the longest prompt with its response
    objective: Objective | None = None  # None on a rank that only generates
    exact_entropy: bool = True
    frozen: Mapping[str, FrozenSource] = field(default_factory=dict)
    secrets: frozenset[str] = field(default=frozenset(), repr=False)  # a tool may use a key of the reward's


class Worker:
    """A rank's parts: weights, media and what generates replies. One that trains has an actor and frozen models."""

    def __init__(self, setup: Setup, sharded: bool = False) -> None:
        redaction.remember(setup.secrets)
        self.setup, self.sharded, rollout = setup, sharded, setup.rollout
        self.files, self.device = ModelFiles(setup.folder, setup.model), choose_device()
        self.backend = choose_backend(setup.model.backend, self.device)
        self.distribution = Distribution(rollout.temperature, rollout.top_p, self.files.banned_ids)
        self.media = MediaStore(setup.feature_cache_gb * 1e9)
        self.stores = [self.media]
        engine = ENGINES[rollout.name]
        engine.check(self.files.config, setup.model.dtype)

        self.weights = self._load(setup.folder, setup.model, setup.objective is not None, self.files, self.media)
        reusable = setup.actor.on_policy and not sharded
        self.prefills = PrefillCache(self.weights, setup.actor.keep_prefill_tokens * reusable)
        self.frozen = {name: self._frozen(source) for name, source in setup.frozen.items()}
        if setup.objective is not None:
            self.actor = Actor(
                *(self.weights, self.distribution, setup.actor, setup.objective, self.prefills),
                exact_entropy=setup.exact_entropy,
                other_sampler=not engine.is_actor or setup.workers.sampler_ranks > 0,
            )
            following = {name: self.frozen[name].scorer.weights for name, own in setup.frozen.items() if own.follows}
            self.storage = Storage(self.weights, self.actor.optimizer, following, self.files, setup.template_kwargs)

        given = EngineSetup(
            *(self.weights, self.prefills, self.files, rollout, setup.actor.micro_batch_tokens),
            *(setup.max_tokens, setup.seed, setup.model.trust_remote_code),
        )
        episodes = Episodes(setup.tools, Dialogue(self.files, setup.template_kwargs))
        self.replier = Replier(engine(given), episodes, self.media, self.distribution, self.files.eos_ids, rollout.stop)

    def _load(
        self, folder: str, settings: ModelConfig, trainable: bool, files: ModelFiles, media: MediaStore
    ) -> Weights:
        actor = self.setup.actor

        def policy_of(model: Any) -> Policy:
            options = {"share_prefix": actor.share_prefix, "checkpointing": actor.gradient_checkpointing}
            policy = make_policy(model, find_family(model.config, settings.family), self.backend, **options)
            if files.vision is not None:
                policy.vision = Vision(model, files.vision, media, frozen=not settings.train_vision)
            return policy

        placing = {"sharded": self.sharded, "cpu_offload": self.setup.workers.cpu_offload}
        return load_weights(folder, settings, policy_of, trainable=trainable, seed=self.setup.seed, **placing)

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
        return FrozenModel(Scorer(weights, distribution, self.setup.actor.micro_batch_tokens), self.weights)

    def call(self, path: Any, *arguments: Any) -> Any:
        """`path` leads to a part's method, through the name of a frozen model if need be; or is a function of this."""
        if callable(path):
            return path(self, *arguments)
        name, _, method = path.partition(".")
        return (getattr(self.frozen[name], method) if name in self.frozen else attrgetter(path)(self))(*arguments)

    def describe(self) -> str:
        text = f"{device_name(self.device)}, in {str(self.weights.dtype).removeprefix('torch.')}"
        importance = self.setup.objective and self.actor.importance
        return f"{text}, with importance weights {importance}" if importance else text

    def end_step(self) -> None:
        """Let go of what sampling kept for the update."""
        for store in self.stores:
            store.end_step()
        self.prefills.clear()
