"""Build the HTML page of `orarl report`. Reading a run needs neither torch nor a model, so none is imported here."""
