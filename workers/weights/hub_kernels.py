"""Keep bitsandbytes from downloading code."""

import importlib
import importlib.util
import logging
import sys


def import_bitsandbytes_offline() -> None:
    """Import bitsandbytes, if it is installed. Call this before anything else imports it, as peft does.

    On a processor with bfloat16 instructions, its import fetches a compiled kernel from the Hub and loads it. It does
    without if the package `kernels` is missing, so that is hidden meanwhile, as is its warning about it.
    """
    if "bitsandbytes" in sys.modules or importlib.util.find_spec("bitsandbytes") is None:
        return
    logger = logging.getLogger("bitsandbytes.backends.cpu.ops")
    was_disabled = logger.disabled
    kernels = sys.modules.get("kernels")
    logger.disabled = True
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        importlib.import_module("bitsandbytes")
    finally:
        logger.disabled = was_disabled
        del sys.modules["kernels"]
        if kernels is not None:
            sys.modules["kernels"] = kernels
