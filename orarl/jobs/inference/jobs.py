from orarl.jobs.evaluate import evaluate  # noqa: F401  # TEMPORARY
from orarl.jobs.generate import generate  # noqa: F401  # TEMPORARY
