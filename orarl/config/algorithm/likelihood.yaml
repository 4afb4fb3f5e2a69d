name: likelihood
collect: [media, rollout, reward, diversity]
stages: [forced_answer]
loss: likelihood
