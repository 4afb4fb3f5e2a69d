"""Fixtures for the tests that need real chat templates."""

from tests.helpers.templates import writer  # noqa: F401
