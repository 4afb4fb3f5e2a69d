"""The page that `orarl.report` writes."""
