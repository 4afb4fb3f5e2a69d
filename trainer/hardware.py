"""The settings that follow the hardware: where the workers run, and over how many cards a batch is spread."""

import logging
import math
from dataclasses import replace

from orarl.config.schema import Config
from orarl.workers.backends.device import visible_gpus
from orarl.workers.distributed import ray_cluster
from orarl.workers.settings import WorkersConfig

logger = logging.getLogger(__name__)


def choose_workers(config: Config, prompts_per_step: int | None = None, max_cards: float = math.inf) -> WorkersConfig:
    """Resolve `workers=auto`. A batch that is already chosen gets as many cards as it divides over."""
    workers = config.workers
    if workers.name != "auto":
        return workers
    if (workers.world_size or 1) > 1 or workers.address or workers.sampler_ranks or config.rollout.tensor_parallel > 1:
        return replace(workers, name="ray")

    cards = workers.world_size or int(min(max_cards, _usable_cards(config)))
    ranks = max(count for count in range(1, cards + 1) if (prompts_per_step or 0) % count == 0)
    if ranks < cards:
        logger.warning("data.prompts_per_step=%d divides over only %d of the %d GPUs.", prompts_per_step, ranks, cards)
    if ranks == 1:
        return replace(workers, name="local")
    return replace(workers, name="ray", world_size=ranks)


def _usable_cards(config: Config) -> int:
    if config.reward.device != "cpu":  # the user has planned the cards, with one for a reward model
        return 1
    return max(1, visible_gpus())


def count_ranks(config: Config) -> tuple[int, bool]:
    """Return the number of ranks that train, and whether each has a GPU. `workers=auto` must be resolved."""
    workers = config.workers
    has_gpus = visible_gpus() > 0
    if workers.name == "local":
        return 1, has_gpus
    world_size = workers.world_size or max(1, visible_gpus())
    if workers.address and not config.trainer.dry_run:
        with ray_cluster.connect(workers) as placement:
            world_size = placement.world_size
            has_gpus = placement.gpu
    return max(1, world_size - workers.sampler_ranks), has_gpus
