"""Train, score and generate from Python. The commands run the same code.

torch takes seconds to import, so nothing here loads it before it is called.
"""
