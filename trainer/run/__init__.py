"""The run folder: its checkpoints, its exports, and resuming or branching from it."""
