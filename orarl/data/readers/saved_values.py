from orarl.data.saved_values import parse_saved  # noqa: F401  # TEMPORARY
