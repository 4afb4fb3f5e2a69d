"""The built-in model families, with their formats for tool calls and for media."""
