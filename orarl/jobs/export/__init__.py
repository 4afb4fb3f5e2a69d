"""From a checkpoint to a model that others can use: its files, its card, and its upload."""
