"""The typed config, its composition with Hydra, and the checks that span its sections. Nothing here reads a run."""
