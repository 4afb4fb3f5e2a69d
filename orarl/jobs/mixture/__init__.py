"""The work of `orarl prepare`, which mixes published annotations into one training file and a held-out canary."""
