"""The task `math`, and how it compares answers.

`task.py` has `answers.py` find the final answer of a response, and `values.py` compare that with the label. A number is
compared by `numbers.py`, and an expression by `expressions.py`. Where a rule must err, it errs against the model, since
training finds any wrong answer that pays.
"""
