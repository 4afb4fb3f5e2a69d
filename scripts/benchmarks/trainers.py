"""One timed run of our trainer or of TRL's. Each returns a dict per step."""

import json
import os
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
from works import LR, SAMPLES, Work

Steps = list[dict[str, float]]
os.environ.update(
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_CPU_KVCACHE_SPACE="1",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    VLLM_NO_USAGE_STATS="1",
)


class _Sampled(Exception):
    """Ends a run of TRL's once it has sampled."""


def run_orarl(name: str, work: Work, rows: Path, steps: int, folder: str) -> Steps:
    """Time a method, as in `grpo` or `grpo:float32`. `padded` is OraRL with each row computing its prompt and media."""
    from orarl.trainer.checkpointer import Checkpointer
    from orarl.trainer.run.settings import load_config
    from orarl.trainer.trainer import Trainer
    from orarl.workers.model.vision import Vision

    method, _, dtype = name.partition(":")
    settings = {
        "algorithm": "orarl" if method == "padded" else method,
        "actor.share_prefix": method != "padded",
        "model.path": work.model,
        "model.dtype": dtype or "auto",
        "data.train_files": f"'{rows}'",
        "data.shuffle": False,
        "data.val_share": 0,
        "data.prompts_per_step": work.prompts,
        "media.max_frames": 4,
        "rollout.n": SAMPLES,
        "rollout.max_new_tokens": work.new_tokens,
        "actor.lr": LR,
        "actor.keep_prefill_tokens": 3584,
        "trainer.steps": steps,
        "trainer.output_dir": folder,
    }
    Checkpointer.save = lambda _: None  # type: ignore[method-assign,assignment]  # neither trainer saves
    if method == "padded":
        Vision.features = lambda self, wanted: list(map(self._encode, wanted))  # type: ignore[method-assign,assignment]
    with Trainer(load_config([f"{key}={value}" for key, value in settings.items()])) as trainer:
        return [trainer.step() for _ in range(steps)]


def run_trl(name: str, work: Work, rows: Path, steps: int, folder: str) -> Steps:
    """Time TRL in the setting that `name` gives, as in `trl:4:vllm`. With 0 `steps`, it samples once and stops."""
    _, micro_batch, *modes = name.split(":")
    dtype = "bfloat16" if "bfloat16" in modes else "float32"  # bfloat16 weights are faster than autocast
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    from orarl.models.hub import locate
    from orarl.tasks import get_task
    from orarl.types import Record

    records = [json.loads(line) for line in rows.read_bytes().splitlines()]
    task = get_task(records[0]["task"])
    marks = []  # the start and the end of each step
    sampling = []  # the seconds from each start to the reward
    task.require()

    class Clock(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            marks.append(time.perf_counter())

        on_step_end = on_step_begin

    def reward(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
        sampling.append(time.perf_counter() - marks[-1])
        if not steps:
            raise _Sampled
        pairs = zip(completions, answer, strict=True)
        return [task.score(c[0]["content"], Record("", "", label, task.name))["overall"] for c, label in pairs]

    def chat(prompt: Any) -> Any:
        return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt

    arguments = GRPOConfig(
        output_dir=folder,
        use_cpu=True,
        bf16=False,
        model_init_kwargs={"dtype": dtype},
        gradient_checkpointing="checkpointing" in modes,
        use_transformers_continuous_batching="continuous" in modes,
        use_vllm="vllm" in modes,
        vllm_mode="colocate",
        vllm_max_model_length=2560,
        vllm_importance_sampling_correction=False,
        per_device_train_batch_size=int(micro_batch),
        gradient_accumulation_steps=work.prompts * SAMPLES // int(micro_batch),
        num_generations=SAMPLES,
        max_completion_length=work.new_tokens,
        learning_rate=LR,
        lr_scheduler_type="constant",
        beta=0.0,
        max_steps=max(1, steps),
        shuffle_dataset=False,
        save_strategy="no",
        report_to="none",
    )
    if "vllm" in modes:
        _fit_vllm_to_the_cpu(dtype)
    data = Dataset.from_list([{"prompt": chat(r["prompt"]), "answer": r["answer"]} for r in records])
    try:
        GRPOTrainer(locate(work.model), reward, args=arguments, train_dataset=data, callbacks=[Clock()]).train()
    except _Sampled:
        return [{"time/step_s": sampling[0], "time/rollout_s": sampling[0]}]
    return [
        {"time/step_s": end - start, "time/rollout_s": sampled, "time/update_s": end - start - sampled}
        for start, end, sampled in zip(marks[::2], marks[1::2], sampling, strict=True)
    ]


def fastest_dtype() -> str:
    """Return the dtype in which this processor is fastest."""
    from orarl.workers.backends.device import cpu_has_bfloat16

    return "bfloat16" if cpu_has_bfloat16() else "float32"


def start_vllm(model: str) -> Any:
    """Start vLLM's CPU build by itself. It is not compiled, which would take minutes."""
    from vllm import LLM

    from orarl.models.hub import locate

    torch.compiler.set_stance("force_eager")
    return LLM(locate(model), dtype=fastest_dtype(), enforce_eager=True, max_model_len=1024, generation_config="vllm")


def _fit_vllm_to_the_cpu(dtype: str) -> None:
    """Set vLLM's dtype, which TRL does not, and replace TRL's weight sync, which fails on the CPU build."""
    from trl.generation import vllm_generation

    def sync_weights(self: Any) -> None:  # a tied head would keep its old values
        self.llm.collective_rpc("reload_weights", kwargs={"weights_iterator": iter(self.model.state_dict().items())})
        self.llm.reset_prefix_cache()

    options = {"dtype": dtype, "load_format": "dummy", "hf_overrides": {"tie_word_embeddings": False}}
    vllm_generation.LLM = partial(vllm_generation.LLM, enforce_eager=True, **options)
    vllm_generation.VLLMGeneration.sync_weights = sync_weights
    torch.compiler.set_stance("force_eager")
