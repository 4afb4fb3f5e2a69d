"""The jobs that use a model and do not train it: evaluate, generate and predict."""
