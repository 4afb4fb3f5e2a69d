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


class _Sampled(Exception):
    pass


def run_orarl(name: str, work: Work, rows: Path, steps: int, folder: str) -> Steps:
    """`name` is an algorithm, or `padded`: OraRL with each row computing its own prompt and media."""
    from meter import Meter

    from orarl.trainer.checkpointer import Checkpointer
    from orarl.trainer.run.settings import load_config
    from orarl.trainer.trainer import Trainer
    from orarl.workers.model.vision import Vision

    settings = {
        "algorithm": "orarl" if name == "padded" else name,
        "actor.share_prefix": name != "padded",
        "model.path": work.model,
        "model.dtype": "float32",
        "data.train_files": f"'{rows}'",
        "data.shuffle": False,
        "data.prompts_per_step": work.prompts,
        "media.max_frames": 4,
        "rollout.n": SAMPLES,
        "rollout.max_new_tokens": work.new_tokens,
        "actor.lr": LR,
        "actor.keep_prefill_tokens": 3584,
        "trainer.steps": steps,
        "trainer.output_dir": folder,
    }
    meter = Meter()
    changes: dict[tuple[Any, str], Any] = {
        **meter.replacements(),
        (Checkpointer, "save"): lambda *_: None,  # neither trainer saves
    }
    if name == "padded":
        changes[Vision, "features"] = lambda self, wanted: [self._encode(media) for media in wanted]
    for (owner, attribute), value in changes.items():
        setattr(owner, attribute, value)
    results = []
    with Trainer(load_config([f"{key}={value}" for key, value in settings.items()])) as trainer:
        for _ in range(steps):
            meter.next_step()
            results.append(trainer.step() | meter.steps[-1])
    return results


def run_trl(name: str, work: Work, rows: Path, steps: int, folder: str) -> Steps:
    """`name` is trl:ROWS, the rows of a micro-batch, and then perhaps :vllm, :continuous or :checkpointing.

    With 0 `steps`, it samples for one step and stops.
    """
    _, micro_batch, *modes = name.split(":")
    os.environ.update(
        VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_CPU_KVCACHE_SPACE="1", VLLM_CPU_OMP_THREADS_BIND="nobind"
    )
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    from orarl.models.hub import locate
    from orarl.tasks import get_task
    from orarl.types import Record

    records = [json.loads(line) for line in rows.read_bytes().splitlines()]
    task, marks, sampling = get_task(records[0]["task"]), [], []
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
        model_init_kwargs={"dtype": "float32"},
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
        _fit_vllm_to_the_cpu()
    data = Dataset.from_list([{"prompt": chat(r["prompt"]), "answer": r["answer"]} for r in records])
    try:
        GRPOTrainer(locate(work.model), reward, args=arguments, train_dataset=data, callbacks=[Clock()]).train()
    except _Sampled:
        return [{"time/step_s": sampling[0], "time/rollout_s": sampling[0]}]
    return [
        {"time/step_s": end - start, "time/rollout_s": sampled, "time/update_s": end - start - sampled}
        for start, end, sampled in zip(marks[::2], marks[1::2], sampling, strict=True)
    ]


def _fit_vllm_to_the_cpu() -> None:
    """TRL would run vLLM in the checkpoint's bfloat16, and its weight sync fails on the CPU build's packed layers."""
    from trl.generation import vllm_generation

    def sync_weights(self: Any) -> None:  # a tied head would keep its old values
        self.llm.collective_rpc("reload_weights", kwargs={"weights_iterator": iter(self.model.state_dict().items())})
        self.llm.reset_prefix_cache()

    options = {"dtype": "float32", "load_format": "dummy", "hf_overrides": {"tie_word_embeddings": False}}
    vllm_generation.LLM = partial(vllm_generation.LLM, enforce_eager=True, **options)
    vllm_generation.VLLMGeneration.sync_weights = sync_weights
    torch.compiler.set_stance("force_eager")
