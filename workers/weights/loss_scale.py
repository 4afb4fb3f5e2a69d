"""Dynamic loss scaling for float16, in which small gradients would round to zero (Micikevicius et al., 2018)."""

import torch

# torch starts at 2**16, and lets the first updates overflow. Here each lost update also costs a rollout.
FIRST_SCALE = 2.0**12
MAX_SCALE = 2.0**16
GROWTH_INTERVAL = 200  # updates without an overflow


class LossScale:
    """The factor on the loss. In any other dtype it is always 1."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.enabled = dtype == torch.float16
        # These are tensors on the host, so that a checkpoint can load into them.
        self.scale = torch.tensor(FIRST_SCALE if self.enabled else 1.0)
        self.finite_updates = torch.zeros(())

    @property
    def value(self) -> float:
        """The current factor."""
        return self.scale.item()

    def update(self, overflowed: bool) -> None:
        """Halve the scale after an overflow, and double it after many updates without one."""
        if not self.enabled:
            return
        if overflowed:
            self.scale.fill_(max(1.0, self.value / 2))
            self.finite_updates.zero_()
            return
        self.finite_updates += 1
        if self.finite_updates >= GROWTH_INTERVAL:
            self.scale.fill_(min(MAX_SCALE, self.value * 2))
            self.finite_updates.zero_()

    def state_dict(self) -> dict[str, torch.Tensor]:
        """Return the live tensors, so that loading into this dict restores the state."""
        return {"scale": self.scale, "finite_updates": self.finite_updates}
