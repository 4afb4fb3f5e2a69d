"""From records to the examples that train, with their oracles.

Start at `examples.py`. It has `oracles.py` write each label as a response, and `oracle_checks.py` find the oracles that
would teach the wrong thing. `cache.py` keeps the result of a large set for the next start.
"""
