"""RL post-training that learns from labels as oracle rollouts. The public surface is listed in docs/api.md."""
