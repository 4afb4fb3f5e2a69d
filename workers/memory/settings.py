"""The settings under `memory.`."""

from dataclasses import dataclass

from orarl.options import option


@dataclass(frozen=True)
class MemoryConfig:
    """What the memory plan may count on."""

    device_gb: float | None = option(
        None,
        "A rank's memory; unset is what its device has. With it, a dry run plans for a GPU of that size.",
        gt=0,
        free=True,
    )
