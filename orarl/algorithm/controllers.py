"""Controllers that move MaxEnt's tau toward an entropy target, and a KL coefficient toward a KL target."""

from __future__ import annotations

import math
from typing import Any

from orarl.algorithm.settings import MaxEntConfig
from orarl.batch import Metrics

MIN_KL_FACTOR = 1e-6  # in place of a factor that would make a KL coefficient 0 or negative
MAX_LOG_TAU_STEP = 50  # so that `exp` cannot overflow
META_STATE_VERSION = 1


def adapt_to_kl(coefficient: float, kl: float | None, target: float, horizon: float, step_size: float) -> float:
    """Return a KL coefficient that is raised if `kl` is above its target, and lowered if it is below.

    This is PPO's adaptive KL controller. It is off unless `target`, `horizon` and `step_size` are all positive.
    """
    kl = _finite_or_none(kl)
    if kl is None or min(target, horizon, step_size) <= 0:
        return coefficient
    relative_error = _clip(kl / target - 1, -step_size, step_size)
    factor = 1 + relative_error / horizon
    return coefficient * (factor if factor > 0 else MIN_KL_FACTOR)


def _finite_or_none(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


def _clip(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)


class MaxEntController:
    """The current tau and beta of MaxEnt. They move after each update, and apply to the next."""

    def __init__(self, config: MaxEntConfig) -> None:
        self.config = config
        self.tau = config.tau
        self.beta = config.beta
        self.entropy_ema: float | None = None
        self.updates = 0
        self.gradients: dict[str, float] = {}  # of the last meta step

    def target_entropy(self, update: int) -> float | None:
        """Return the entropy target at an update. It moves linearly from its start to its final value."""
        start, final = self.config.entropy_ends
        horizon = self.config.target_entropy_horizon
        if start is None or final is None or horizon <= 0:
            return final
        return start + (final - start) * min(update, horizon) / horizon

    def update(self, entropy: float | None, kl: float | None, lr_scale: float = 1.0) -> Metrics:
        """Move tau and beta, given one update's normalised weight entropy and its KL over the whole batch.

        A measurement that is None or not finite changes nothing.
        """
        config = self.config
        self.updates += 1
        entropy = _finite_or_none(entropy)
        kl = _finite_or_none(kl)
        step_scale = max(0.0, lr_scale) if config.follow_lr_schedule else 1.0
        target = self.target_entropy(self.updates)
        metrics = {} if target is None else {"maxent/target_entropy": target}

        if not config.meta.enabled:
            if target is not None and entropy is not None:
                self._adapt_tau(entropy, target, step_scale)
            self.beta = adapt_to_kl(self.beta, kl, config.kl_target, config.kl_horizon, config.kl_ctl_step_size)
        elif self.updates % config.meta.update_interval == 0:
            if target is not None and entropy is not None:
                metrics |= self._meta_step_tau(entropy - target, step_scale)
            if config.kl_target > 0 and kl is not None:
                metrics |= self._meta_step_beta(kl - config.kl_target, step_scale)
        return metrics

    def _adapt_tau(self, entropy: float, target: float, step_scale: float) -> None:
        """Take a step on log tau, toward the target, from a moving average of the entropy."""
        if self.updates <= self.config.tau_warmup_steps:
            return
        self.entropy_ema = entropy if self.entropy_ema is None else 0.9 * self.entropy_ema + 0.1 * entropy
        if self.config.tau_lr > 0:
            log_step = min(self.config.tau_lr * step_scale * (target - self.entropy_ema), MAX_LOG_TAU_STEP)
            self.tau = self._clip_tau(self.tau * math.exp(log_step))

    def _meta_step_tau(self, gradient: float, step_scale: float) -> Metrics:
        meta = self.config.meta
        self.gradients["tau_grad"] = gradient
        unbounded = self.tau - (meta.tau_lr or meta.lr) * step_scale * gradient
        self.tau = self._clip_tau(unbounded)
        return {"maxent/meta/tau_grad": gradient, "maxent/meta/tau_bound_hit": float(unbounded != self.tau)}

    def _meta_step_beta(self, gradient: float, step_scale: float) -> Metrics:
        meta = self.config.meta
        self.gradients["beta_grad"] = gradient
        limit = meta.beta_grad_clip or math.inf
        unbounded = self.beta + (meta.beta_lr or meta.lr) * step_scale * _clip(gradient, -limit, limit)
        self.beta = max(0.0, unbounded)
        return {"maxent/meta/beta_grad": gradient, "maxent/meta/beta_bound_hit": float(unbounded < 0)}

    def _clip_tau(self, tau: float) -> float:
        return _clip(tau, self.config.tau_min, self.config.tau_max or math.inf)

    def state_dict(self) -> dict[str, Any]:
        """Return the state for a checkpoint."""
        return {
            "tau": self.tau,
            "beta": self.beta,
            "tau_log": math.log(self.tau),
            "tau_entropy_ema": self.entropy_ema,
            "updates": self.updates,
            "meta": {"version": META_STATE_VERSION, **self.gradients},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore a checkpoint's state, or only its count of updates under `overwrite_from_config`.

        Raises `ValueError` if the state is corrupt.
        """
        try:
            tau = float(state["tau"])
            beta = float(state["beta"])
            updates = int(state["updates"])
            entropy_ema = None if state["tau_entropy_ema"] is None else float(state["tau_entropy_ema"])
            gradients = dict(state["meta"])
            version = gradients.pop("version")
            if not (tau > 0 and 0 <= beta < math.inf and version == META_STATE_VERSION):
                raise ValueError("a value is out of range")
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"Cannot load the corrupt controller state {state}: {error!r}") from error

        self.updates = updates
        if not self.config.overwrite_from_config:
            self.tau = tau
            self.beta = beta
            self.entropy_ema = entropy_ema
            self.gradients = gradients
