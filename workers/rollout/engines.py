"""The engines, by the names that `rollout=` takes."""

from orarl.workers.rollout.interface import Engine
from orarl.workers.rollout.transformers_engine import TransformersEngine
from orarl.workers.rollout.vllm_engine import VllmEngine

ENGINES: dict[str, type[Engine]] = {"transformers": TransformersEngine, "vllm": VllmEngine}
