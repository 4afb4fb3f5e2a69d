"""What holds a model or runs users' code."""
