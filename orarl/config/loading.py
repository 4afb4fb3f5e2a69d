from orarl.config.composition import explain  # noqa: F401  # TEMPORARY
from orarl.config.composition import is_argument  # noqa: F401  # TEMPORARY
from orarl.config.composition import keys_of  # noqa: F401  # TEMPORARY
from orarl.config.composition import unknown_key  # noqa: F401  # TEMPORARY
from orarl.trainer.run.settings import config_from  # noqa: F401  # TEMPORARY
from orarl.trainer.run.settings import finalize  # noqa: F401  # TEMPORARY
from orarl.trainer.run.settings import load_config  # noqa: F401  # TEMPORARY
