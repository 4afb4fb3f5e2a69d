"""Controllers that move MaxEnt's tau and beta toward an entropy and a KL target, once per update."""

from __future__ import annotations

import math
from typing import Any

from orarl.algorithm.settings import MaxEntConfig
from orarl.batch import Metrics


def adapt_to_kl(coefficient: float, kl: float | None, target: float, horizon: float, step_size: float) -> float:
    """Raise a KL coefficient when KL is above its target, and lower it when below. Off unless all three are set."""
    if not _measured(kl) or min(target, horizon, step_size) <= 0:
        return coefficient
    assert kl is not None
    factor = 1 + min(max(kl / target - 1, -step_size), step_size) / horizon
    return coefficient * (factor if factor > 0 else 1e-6)


def _measured(value: float | None) -> bool:
    return value is not None and math.isfinite(value)


class MaxEntController:
    """Holds tau and beta. `update` hears one update's whole-batch measurements; the result applies to the next."""

    def __init__(self, config: MaxEntConfig) -> None:
        self.config = config
        self.tau, self.beta = config.tau, config.beta
        self.entropy_ema: float | None = None
        self.updates = 0
        self.gradients: dict[str, float] = {}

    def target_entropy(self, t: int) -> float | None:
        start, final = self.config.entropy_ends
        horizon = self.config.target_entropy_horizon
        if start is None or final is None or horizon <= 0:
            return final
        return start + (final - start) * min(t, horizon) / horizon

    def update(self, entropy: float | None, kl: float | None, lr_scale: float = 1.0) -> Metrics:
        """`entropy` is the normalised weight entropy h; None or a non-finite measurement changes nothing."""
        config = self.config
        self.updates += 1
        target = self.target_entropy(self.updates)
        metrics = {} if target is None else {"maxent/target_entropy": target}
        entropy, kl = (value if _measured(value) else None for value in (entropy, kl))
        scale = max(0.0, lr_scale) if config.follow_lr_schedule else 1.0
        if config.meta.enabled:
            due = self.updates % config.meta.update_interval == 0
            return metrics | (self._meta_step(entropy, target, kl, scale) if due else {})

        if target is not None and entropy is not None and self.updates > max(0, config.tau_warmup_steps):
            self.entropy_ema = entropy if self.entropy_ema is None else 0.9 * self.entropy_ema + 0.1 * entropy
            if config.tau_lr > 0:
                exponent = min(config.tau_lr * scale * (target - self.entropy_ema), 50)
                self.tau = self._clamp(self.tau * math.exp(exponent))
        self.beta = adapt_to_kl(self.beta, kl, config.kl_target, config.kl_horizon, config.kl_ctl_step_size)
        return metrics

    def _meta_step(self, entropy: float | None, target: float | None, kl: float | None, scale: float) -> Metrics:
        meta = self.config.meta
        metrics: Metrics = {}
        if target is not None and entropy is not None:
            self.gradients["tau_grad"] = entropy - target
            free = self.tau - (meta.tau_lr or meta.lr) * scale * (entropy - target)
            self.tau = self._clamp(free)
            metrics |= {"maxent/meta/tau_grad": entropy - target, "maxent/meta/tau_bound_hit": float(free != self.tau)}
        if self.config.kl_target > 0 and kl is not None:
            self.gradients["beta_grad"] = gradient = kl - self.config.kl_target
            limit = meta.beta_grad_clip or math.inf
            free = self.beta + (meta.beta_lr or meta.lr) * scale * min(max(gradient, -limit), limit)
            self.beta = max(0.0, free)
            metrics |= {"maxent/meta/beta_grad": gradient, "maxent/meta/beta_bound_hit": float(free < 0)}
        return metrics

    def _clamp(self, tau: float) -> float:
        return min(max(tau, self.config.tau_min), self.config.tau_max or math.inf)

    def state_dict(self) -> dict[str, Any]:
        return {
            "tau": self.tau,
            "beta": self.beta,
            "tau_log": math.log(self.tau),
            "tau_entropy_ema": self.entropy_ema,
            "updates": self.updates,
            "meta": {"version": 1, **self.gradients},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Saved values beat the config unless `overwrite_from_config`. A corrupt state raises."""
        try:
            tau, beta, updates = float(state["tau"]), float(state["beta"]), int(state["updates"])
            ema = None if state["tau_entropy_ema"] is None else float(state["tau_entropy_ema"])
            gradients = dict(state["meta"])
            if not (tau > 0 and 0 <= beta < math.inf and gradients.pop("version") == 1):
                raise ValueError("a value is out of range")
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"corrupt controller state {state}: {error!r}") from error
        self.updates = updates
        if not self.config.overwrite_from_config:
            self.tau, self.beta, self.entropy_ema, self.gradients = tau, beta, ema, gradients
