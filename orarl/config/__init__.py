"""The typed schema, the YAML groups over it, and their checks."""
