name: gspo
loss: gspo
clip_low: 3e-4
clip_high: 4e-4
