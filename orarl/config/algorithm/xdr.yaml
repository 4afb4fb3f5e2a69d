name: xdr
scale_rewards: false
stages: [advantage, xdr]
loss: dr_grpo
