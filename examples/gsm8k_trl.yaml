# TRL's usual script for GSM8K. Run it from the checkout. With `algorithm=orarl` it trains with OraRL.
algorithm: grpo
model: {path: Qwen/Qwen2.5-1.5B-Instruct}
data:
  train_files: hf:openai/gsm8k:main:train
  system_prompt: "Reply in this form:\n<reasoning>\n...\n</reasoning>\n<answer>\n...\n</answer>"
  instruction: ""
  # GSM8K's worked solutions, in that form. GRPO does not use them.
  oracle_template: "<reasoning>\n{{ answer.split('####')[0] | trim }}\n</reasoning>\n<answer>\n{{ answer.split('####')[-1] | trim }}\n</answer>"
reward:
  function: [examples/gsm8k_rewards.py:correct, examples/gsm8k_rewards.py:is_number, examples/gsm8k_rewards.py:has_format]
  verdict: correct
rollout: {n: 16, max_new_tokens: 786}
actor: {lr: 5e-6, betas: [0.9, 0.99], weight_decay: 0.1, warmup_ratio: 0.1, lr_schedule: cosine, max_grad_norm: 0.1}
