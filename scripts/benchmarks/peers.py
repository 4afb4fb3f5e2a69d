"""Do one job of `features.py` with another library, in its fastest setting. Run as: peers.py NAME SETTINGS FOLDER."""

import json
import sys
from pathlib import Path
from typing import Any

from works import TEXT_MODEL

from orarl.runtime.process import prepare_process


def read_rows(path: str) -> list[dict[str, str]]:
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def trl_sft(settings: dict[str, Any], folder: str) -> None:
    """Train for one epoch with TRL's `SFTTrainer`, which then saves a checkpoint and the model, as we do."""
    from trainers import fastest_dtype

    from orarl.workers.weights.hub_kernels import import_bitsandbytes_offline

    rank = settings.get("model.lora_rank")
    import_bitsandbytes_offline()
    from datasets import Dataset
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    conversations = [
        {
            "prompt": [{"role": "user", "content": row["prompt"]}],
            "completion": [{"role": "assistant", "content": row["answer"]}],
        }
        for row in read_rows(settings["data.train_files"])
    ]
    arguments = SFTConfig(
        output_dir=folder,
        use_cpu=True,
        bf16=False,
        model_init_kwargs={"dtype": fastest_dtype()},
        gradient_checkpointing=False,
        per_device_train_batch_size=settings["data.prompts_per_step"],
        train_sampling_strategy="group_by_length",
        num_train_epochs=1,
        report_to="none",
    )
    adapter = LoraConfig(r=rank, target_modules="all-linear", task_type="CAUSAL_LM") if rank else None
    trainer = SFTTrainer(TEXT_MODEL, arguments, train_dataset=Dataset.from_list(conversations), peft_config=adapter)
    trainer.train()
    trainer.save_model()


def vllm_predict(settings: dict[str, Any], folder: str) -> None:
    """Generate a greedy response to each record with vLLM."""
    from trainers import start_vllm
    from vllm import SamplingParams

    chats = [[{"role": "user", "content": row["prompt"]}] for row in read_rows(settings["data.val_files"])]
    parameters = SamplingParams(temperature=0, max_tokens=settings["rollout.max_new_tokens"])
    start_vllm(TEXT_MODEL).chat(chats, parameters, use_tqdm=False)


if __name__ == "__main__":
    prepare_process()  # the peers get our allocator settings too
    peer = {"trl_sft": trl_sft, "vllm_predict": vllm_predict}[sys.argv[1]]
    peer(json.loads(sys.argv[2]), sys.argv[3])
