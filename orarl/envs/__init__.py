"""Environments that keep state through an episode: a class written for TRL, or an OpenEnv server."""
