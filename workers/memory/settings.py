"""The settings under `memory.`."""

from dataclasses import dataclass

from orarl.options import option


@dataclass(frozen=True)
class MemoryConfig:
    """The hardware that the memory plan assumes."""

    device_gb: float | None = option(
        None,
        "The memory of each rank. Unset, it is what the device has. A dry run plans for a GPU of this size.",
        gt=0,
        free=True,
    )
