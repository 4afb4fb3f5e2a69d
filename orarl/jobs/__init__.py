"""The work of every command but training and the report. A job's module has the name of its command.

`evaluate`, `generate` and `predict` share `inference_model`. `mixture/` is the work of `orarl prepare`.
"""
