"""Running reward functions. Reward processes import this package, so it stays clear of torch."""
