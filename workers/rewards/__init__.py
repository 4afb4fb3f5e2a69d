"""Call reward functions. The reward processes import this package, so none of it imports torch at the top."""
