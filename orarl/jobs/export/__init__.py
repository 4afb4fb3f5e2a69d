"""Turn a checkpoint into a model that others can use: its files, its card, and its upload. `job.py` runs the steps."""
