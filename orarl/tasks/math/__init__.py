"""The task `math`, and how it compares answers."""
