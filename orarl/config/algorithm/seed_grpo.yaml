name: seed_grpo
stages: [advantage, seed]
