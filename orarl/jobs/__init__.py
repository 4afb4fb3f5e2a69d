"""The jobs besides training: evaluate, predict, export, compare, and preparing a mixture."""
