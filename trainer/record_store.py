"""Delete this file once trainer/build.py uses `orarl.trainer.dataset.cache`."""  # TEMPORARY

from orarl.trainer.dataset.cache import CachedSet

Prepared = CachedSet
