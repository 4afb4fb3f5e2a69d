# verl's GSM8K example with LoRA. Its own Parquet files work too, as data.train_files. Add workers=ray rollout=vllm on GPUs.
algorithm: grpo
model: {path: Qwen/Qwen2.5-3B-Instruct, lora_rank: 64, lora_alpha: 32}
data:
  train_files: hf:openai/gsm8k:main:train
  val_files: hf:openai/gsm8k:main:test
  prompts_per_step: 16
  max_prompt_tokens: 512
rollout: {n: 5, max_new_tokens: 1024}
actor: {lr: 3e-6}
reference: {kl_loss_coef: 0.001}
trainer: {save_every: 20, val_every: 5}
