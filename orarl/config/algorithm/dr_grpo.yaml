name: dr_grpo
scale_rewards: false
loss: dr_grpo
