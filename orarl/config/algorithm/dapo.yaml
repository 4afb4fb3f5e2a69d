name: dapo
clip_high: 0.28
dynamic_sampling: true
overlong_share: 0.2
