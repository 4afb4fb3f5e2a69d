"""Generate responses: the engines, and the episodes that are played with one."""
