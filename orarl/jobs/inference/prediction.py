from orarl.jobs.predict import predict  # noqa: F401  # TEMPORARY
