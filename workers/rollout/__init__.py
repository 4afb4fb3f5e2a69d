"""Rollout engines. Token ids go in, and token ids with their log-probs come out."""
