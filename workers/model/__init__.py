"""The model side. It takes tensors and imports neither verl nor Ray."""
