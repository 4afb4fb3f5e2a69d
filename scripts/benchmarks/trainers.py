"""One timed run of our trainer or of TRL's. Each returns a dict per step."""

import json
import os
import time
from pathlib import Path
from typing import Any

import torch
from works import LR, SAMPLES, Work

Steps = list[dict[str, float]]


def run_orarl(name: str, work: Work, rows: Path, steps: int, folder: str) -> Steps:
    """`name` is an algorithm, or `padded`: OraRL with each row computing its own prompt and media."""
    from orarl.config.loading import load_config
    from orarl.trainer.jobs import train
    from orarl.trainer.loop import Loop
    from orarl.workers import worker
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
        "actor.keep_prefill_tokens": 2560,
        "trainer.steps": steps,
        "trainer.output_dir": folder,
    }
    flops, make_policy = [0.0], worker.make_policy

    def counted(model: Any, **options: Any) -> Any:
        body = [m.weight.numel() for m in model.get_decoder().modules() if isinstance(m, torch.nn.Linear)]
        head = model.get_output_embeddings()
        for module, weights in ((model.get_input_embeddings(), sum(body)), (head, head.weight.numel())):

            def count(_: Any, __: Any, output: torch.Tensor, weights: int = weights) -> None:
                if torch._C._current_graph_task_id() == -1:  # not a recomputation
                    flops[-1] += (6 if torch.is_grad_enabled() else 2) * weights * output[..., 0].numel()

            module.register_forward_hook(count)
        return make_policy(model, **options)

    changes: dict[tuple[Any, str], Any] = {
        (worker, "make_policy"): counted,
        (Loop, "_show"): lambda *_: flops.append(0.0),
        (Loop, "_save"): lambda *_: None,  # neither trainer saves
        (Loop, "_export"): lambda *_: None,
    }
    if name == "padded":
        changes[Vision, "features"] = lambda self, wanted: [self._encode(media) for media in wanted]
    for (owner, attribute), value in changes.items():
        setattr(owner, attribute, value)
    history = train(load_config([f"{key}={value}" for key, value in settings.items()])).history()
    return [step | {"flops": count} for step, count in zip(history, flops, strict=False)]


def run_trl(name: str, work: Work, rows: Path, steps: int, folder: str) -> Steps:
    """`name` is trl:ROWS, the rows of a micro-batch, and then perhaps :vllm, :continuous or :checkpointing."""
    _, micro_batch, *modes = name.split(":")
    os.environ.update(
        VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_CPU_KVCACHE_SPACE="1", VLLM_CPU_OMP_THREADS_BIND="nobind"
    )
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    from orarl.data.types import Record
    from orarl.tasks import get_task

    records = [json.loads(line) for line in rows.read_bytes().splitlines()]
    task, marks, sampling = get_task(records[0]["task"]), [], []
    task.require()

    class Clock(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            marks.append(time.perf_counter())

        on_step_end = on_step_begin

    def reward(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
        sampling.append(time.perf_counter() - marks[-1])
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
        max_steps=steps,
        shuffle_dataset=False,
        save_strategy="no",
        report_to="none",
    )
    if "vllm" in modes:  # TRL passes no dtype, and vLLM would take the checkpoint's bfloat16
        from functools import partial

        from trl.generation import vllm_generation

        vllm_generation.LLM = partial(vllm_generation.LLM, dtype="float32", enforce_eager=True)
        torch.compiler.set_stance("force_eager")
    data = Dataset.from_list([{"prompt": chat(r["prompt"]), "answer": r["answer"]} for r in records])
    GRPOTrainer(work.model, reward, args=arguments, train_dataset=data, callbacks=[Clock()]).train()
    return [
        {"time/step_s": end - start, "time/rollout_s": sampled, "time/update_s": end - start - sampled}
        for start, end, sampled in zip(marks[::2], marks[1::2], sampling, strict=True)
    ]
