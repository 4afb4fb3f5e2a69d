"""Generating replies: the engines, and the episodes that are played with one."""
