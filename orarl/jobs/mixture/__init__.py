"""`python -m orarl.prepare`: published annotations to one de-duplicated training file and a canary."""
