"""The settings of the methods: under `algorithm.`, `maxent.`, `entropy.`, `reference.` and `teacher.`."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import inf
from typing import Any

from orarl import plugins
from orarl.options import option, section


@dataclass(frozen=True)
class AlgorithmConfig:
    """A method: its stages, its advantages and its loss."""

    name: str = option("orarl", "Set by algorithm=.")
    collect: list[str] = option(
        [
            "media",
            "rollout",
            "answer_cut",
            "oracle",
            "reward",
            "diversity",
            "variance_filter",
            "refill",
            "reward_shaping",
        ],
        "Stages from prompts to scored rows. One whose settings are off is left out.",
    )
    stages: list[str] = option(["advantage", "maxent"], "Stages from scored rows to the update; file.py:name is yours.")
    stage_args: dict[str, Any] = option({}, "Keyword arguments of your stages, under each one's name.")
    estimator: str = option("grpo", "Advantages: orarl, grpo, opmd, rloo, reinforce_pp or file.py:function.")
    estimator_args: dict[str, Any] = option({}, "Keyword arguments of your estimator.")
    loss: str = option(
        "ppo", "ppo, dr_grpo, gspo, cispo, luffy, likelihood, distill, listwise, cross_entropy or file.py:function."
    )
    aggregation: str | None = option(
        None,
        "How the tokens' losses are averaged; unset is the loss's own way.",
        choices=("token-mean", "seq-mean-token-mean", "seq-mean-token-sum", "seq-mean-token-sum-norm"),
        needs="a built-in loss on tokens",
    )
    loss_args: dict[str, Any] = option({}, "Keyword arguments of your loss.")
    terms: list[str] = option([], "Further terms of the objective, as file.py:function. They are added to the loss.")
    term_args: dict[str, Any] = option({}, "Keyword arguments of those terms, under each one's name.")
    group_by: str = option("task", "What a group is, for estimator and filter.", choices=("task", "run", "step"))
    clip_low: float = option(0.2, "The PPO ratio is clipped at 1 minus this.", ge=0, lt=1, needs="a clipped loss")
    clip_high: float = option(0.2, "The PPO ratio is clipped at 1 plus this.", ge=0, needs="a clipped loss")
    dual_clip: float = option(3.0, "Largest ratio that counts for a negative advantage.", gt=1, needs="the PPO loss")
    cispo_cap: float = option(5.0, "CISPO: largest weight of a token.", ge=1, needs="the cispo loss")
    luffy_gamma: float = option(0.1, "LUFFY: an oracle's token counts as p / (p + this).", gt=0, needs="the luffy loss")
    overlong_share: float = option(
        0.0, "DAPO: a reply loses up to 1 of its reward over this last share of the token limit.", ge=0, le=1
    )

    oracle: bool = option(False, "Add each row's label to its group. On for orarl, luffy and sft.")
    directional_gain: bool = option(True, "OraRL: amplify the rows above the mean.", needs="the orarl estimator")
    directional_gain_gamma: float = option(0.25, "OraRL: power of that gain.", gt=0, needs="the orarl estimator")
    detached_oracle: bool = option(True, "OraRL: keep the oracle out of the baseline.", needs="the orarl estimator")
    oracle_reward_gate_beta: float = option(
        2.0, "OraRL: power of the oracle's gate w.", gt=0, needs="the orarl estimator"
    )
    detached_oracle_advantage_scale: float = option(
        2.0, "OraRL: the oracle's advantage is this times w.", gt=0, needs="the orarl estimator"
    )
    detached_oracle_match_best_ratio: float = option(
        1.2, "OraRL: its cap, relative to the best policy row.", gt=0, needs="the orarl estimator"
    )
    detached_oracle_match_best_min: float = option(
        0.05, "OraRL: least value of that cap.", ge=0, needs="the orarl estimator"
    )
    detached_oracle_match_best_max: float = option(
        1.0, "OraRL: greatest value of that cap.", ge=0, needs="the orarl estimator"
    )
    selection: bool = option(True, "OraRL: train on a few rows per group.", needs="the stage selection")
    selection_prune_ratio: float = option(
        0.5, "OraRL: K = floor(n * (1 - this)) rows are kept.", gt=0, lt=1, needs="the stage selection"
    )
    selection_positive_quota: int | None = option(
        None, "OraRL: positive rows kept; unset is (K - 1) // 2.", ge=0, needs="the stage selection"
    )
    selection_negative_quota: int | None = option(
        None, "OraRL: negative rows kept; unset is the rest.", ge=0, needs="the stage selection"
    )
    correction: bool = option(True, "OraRL: centre and rescale the kept advantages.", needs="the stage correction")
    post_selection_rms_min_scale: float = option(
        0.25, "OraRL: least factor of that rescaling.", ge=0, le=1, needs="the stage correction"
    )

    epsilon: float = option(1e-6, "GRPO: added to the standard deviation.", gt=0, needs="the grpo or orarl estimator")
    scale_rewards: bool = option(
        True, "GRPO: divide by the group's standard deviation.", needs="the grpo or orarl estimator"
    )
    baseline: str = option(
        "mean", "OPMD: the group's baseline.", choices=("mean", "logavgexp"), needs="the opmd estimator"
    )
    tau: float = option(1.0, "OPMD: temperature of logavgexp.", gt=0, needs="the opmd estimator")
    xdr_tau: float = option(
        0.05, "xDr: temperature of the row weights; inf is off.", ge=0, le=inf, needs="the stage xdr"
    )
    seed_alpha: float = option(0.0417, "SEED: how much disagreement shrinks a group.", ge=0, needs="the stage seed")
    length_normalize_policy: bool = option(
        False, "Listwise: use a row's mean log-prob, not its sum.", needs="the listwise loss"
    )
    skip_zero_variance_groups: bool = option(
        False, "Listwise: leave out groups with equal rewards.", needs="the listwise loss"
    )
    listwise_clip: bool = option(False, "Listwise: add the clipped sequence-ratio term.", needs="the listwise loss")
    listwise_clip_coef: float = option(1.0, "Listwise: weight of that term.", ge=0, needs="the listwise loss")
    listwise_clip_baseline: float | None = option(
        None, "Listwise: taken from w in that term; unset is 1/K.", needs="the listwise loss"
    )

    variance_filter: bool = option(False, "Drop groups whose rewards, oracle included, hardly vary.")
    variance_threshold: float = option(
        0.0, "Groups with at most this variance are dropped.", ge=0, needs="the variance filter"
    )
    dynamic_sampling: bool = option(False, "Filter by variance, then draw more prompts until the batch is full.")
    max_refills: int = option(10, "Further draws that a step may make.", ge=1, free=True, needs="dynamic sampling")
    allow_short_batch: bool = option(
        False, "When those run out, train on what there is.", free=True, needs="dynamic sampling"
    )

    def problems(self) -> Iterator[str]:
        stages = [*self.collect, *self.stages]
        own = {plugins.short_name(stage) for stage in stages if plugins.is_reference(stage)}
        if self.detached_oracle_match_best_min > self.detached_oracle_match_best_max:
            yield (
                f"algorithm.detached_oracle_match_best_min={self.detached_oracle_match_best_min} is above the max, "
                f"{self.detached_oracle_match_best_max}. Lower it."
            )
        if self.group_by != "task" and (self.estimator == "orarl" or not own):
            yield (
                f"algorithm.group_by={self.group_by} needs a stage of your own that emits a row per turn, with run_id "
                "and turn columns, and an estimator other than orarl. Use task."
            )
        if "correction" in stages and self.correction and self.oracle and self.estimator != "orarl":
            yield f"algorithm.estimator={self.estimator} has no correction. Set algorithm.correction=false."
        if not own and "rollout" not in stages and not ("oracle" in stages and self.oracle):
            yield f"algorithm={self.name} with algorithm.oracle=false has no rows to train on. Set it to true."
        if unused := set(self.stage_args) - own:
            yield f"algorithm.stage_args.{unused.pop()} is not one of your stages. Add it to algorithm.stages."
        if unused := set(self.term_args) - set(map(plugins.short_name, self.terms)):
            yield f"algorithm.term_args.{unused.pop()} is not one of your terms. Add it to algorithm.terms."
        for key in ("estimator", "loss"):
            if getattr(self, f"{key}_args") and not plugins.is_reference(getattr(self, key)):
                yield f"algorithm.{key}_args is for your own {key}. Built-in ones have keys of their own; see --help."

    @property
    def compares_rows(self) -> bool:
        """Whether a group of one sample would teach nothing."""
        return self.loss != "distill" and not (self.estimator == "reinforce_pp" and "advantage" in self.stages)

    @property
    def uses_reward(self) -> bool:
        """If not, as where only a teacher scores, training records need neither a label nor a task."""
        return self.loss != "distill" or "reward" in self.collect or self.oracle

    @property
    def samples(self) -> bool:
        """Whether the method has rows besides oracles: from the rollout, or from a user's stage in its place."""
        return [stage for stage in self.collect if stage != "media"][:1] != ["oracle"]


@dataclass(frozen=True)
class MetaConfig:
    """Gradient steps on MaxEnt's tau and beta, in place of its controllers."""

    enabled: bool = option(False, "Replace both controllers by plain gradient steps.")
    method: str = option("analytic", "How the gradients are found.", choices=("analytic",), needs="maxent.meta.enabled")
    update_interval: int = option(1, "Updates between steps.", ge=1, needs="maxent.meta.enabled")
    lr: float = option(0.0, "Step size where the next two are 0.", ge=0, needs="maxent.meta.enabled")
    tau_lr: float = option(0.0, "Step size of tau.", ge=0, needs="maxent.meta.enabled")
    beta_lr: float = option(0.0, "Step size of beta.", ge=0, needs="maxent.meta.enabled")
    beta_grad_clip: float = option(0.0, "Limit on beta's gradient; 0 is none.", ge=0, needs="maxent.meta.enabled")


@dataclass(frozen=True)
class MaxEntConfig:
    """How MaxEnt weights the rows of a group, and how its controllers steer that."""

    enabled: bool = option(False, "Reweight the policy rows of each group. On for orarl and listwise.")
    tau: float = option(1.0, "Lower favours the best row more; inf is off.", gt=0, le=inf, needs="maxent.enabled")
    beta: float = option(0.0, "Weight of the reference log-prob.", ge=0, needs="maxent.enabled")
    q_temperature: float = option(1.0, "Temperature of the target q.", gt=0, needs="maxent.enabled")
    q_epsilon: float = option(1e-6, "Least mass of a row in q.", ge=0, needs="maxent.enabled")
    length_normalize_ref: bool = option(
        True, "Use a row's mean reference log-prob, not its sum.", needs="maxent.enabled"
    )
    token_reweight: bool = option(False, "Multiply each weight by the row's length.", needs="maxent.enabled")
    target_entropy: float | None = option(
        None,
        "Target entropy of a group's K weights, as a share of ln K; divide nats by ln K.",
        gt=0,
        le=1,
        needs="maxent.enabled",
    )
    target_entropy_start: float | None = option(
        None, "That target at the start, as nats / ln K.", gt=0, le=1, needs="maxent.enabled"
    )
    target_entropy_final: float | None = option(
        None, "That target after the horizon, as nats / ln K.", gt=0, le=1, needs="maxent.enabled"
    )
    target_entropy_horizon: int = option(0, "Updates over which it moves.", needs="maxent.enabled")
    tau_lr: float = option(0.0, "Step size of the tau controller.", ge=0, needs="maxent.enabled")
    tau_warmup_steps: int = option(-1, "Updates before that controller starts.", needs="maxent.enabled")
    tau_min: float = option(0.25, "Controllers keep tau at least this.", gt=0, needs="maxent.enabled")
    tau_max: float = option(10.0, "Controllers keep tau at most this; 0 is no cap.", ge=0, needs="maxent.enabled")
    kl_target: float = option(0.0, "KL that the beta controller aims for.", ge=0, needs="maxent.enabled")
    kl_horizon: float = option(0.0, "Updates over which beta reacts.", ge=0, needs="maxent.enabled")
    kl_ctl_step_size: float = option(0.0, "Limit on the relative KL error.", ge=0, needs="maxent.enabled")
    follow_lr_schedule: bool = option(
        False, "Scale the controllers' step sizes by the learning-rate schedule.", needs="maxent.enabled"
    )
    overwrite_from_config: bool = option(
        False, "On resume, take tau and beta from here.", free=True, needs="maxent.enabled"
    )
    meta: MetaConfig = section(MetaConfig)

    @property
    def active(self) -> bool:
        return self.enabled and self.tau < inf

    @property
    def entropy_ends(self) -> tuple[float | None, float | None]:
        return self.target_entropy_start or self.target_entropy, self.target_entropy_final or self.target_entropy

    @property
    def needs_reference(self) -> bool:
        return self.active and (self.beta > 0 or self.kl_target > 0)

    def problems(self) -> Iterator[str]:
        if not self.active:
            return
        if self.entropy_ends.count(None) == 1:
            yield "Only one of maxent.target_entropy_start and _final is known. Set both, or maxent.target_entropy."
        if 0 < self.tau_max < self.tau_min:
            yield f"maxent.tau_max={self.tau_max} is below maxent.tau_min={self.tau_min}. Raise it; 0 is no cap."
        controlled = min(self.kl_target, self.kl_horizon, self.kl_ctl_step_size) > 0
        if controlled and self.beta == 0 and not self.meta.enabled:
            yield "The beta controller multiplies, so maxent.beta=0 can never move. Start it above 0."


@dataclass(frozen=True)
class EntropyConfig:
    """Bonuses for entropy, in the loss or in the reward."""

    loss_coef: float = option(0.0, "Bonus in the loss per unit of token entropy / log(vocabulary).", ge=0)
    reward_coef: float = option(0.0, "Bonus in the reward for rows of higher entropy than their group.")
    mode: str = option(
        "exact",
        "Logged entropy; sample is -log p of the token. A loss bonus is always exact.",
        choices=("exact", "sample"),
        free=True,
    )
    kl_gate: bool = option(False, "Scale the loss bonus by how far KL is from its target.", needs="entropy.loss_coef")
    kl_gate_target: float = option(0.04, "That target.", gt=0, needs="entropy.kl_gate")
    kl_gate_gain: float = option(1.0, "Strength of the gate.", ge=0, needs="entropy.kl_gate")
    trust_zone: bool = option(False, "No bonus at all above the target.", needs="entropy.kl_gate")


@dataclass(frozen=True)
class ReferenceConfig:
    """How the policy is held near the reference model, and how that model moves."""

    kl_loss_coef: float = option(0.0, "Weight of the KL to the reference policy in the loss.", ge=0)
    kl_reward_coef: float = option(0.0, "Weight of the KL penalty in the reward.", ge=0)
    kl_target: float = option(0.0, "With the next two, adapts kl_loss_coef toward this KL.", ge=0)
    kl_horizon: float = option(0.0, "Updates over which it reacts.", ge=0, needs="reference.kl_target")
    kl_ctl_step_size: float = option(0.0, "Limit on the relative KL error.", ge=0, needs="reference.kl_target")
    ema: bool = option(False, "Let the reference follow the policy.")
    ema_decay: float = option(0.995, "Share of the old reference that is kept.", ge=0, le=1, needs="reference.ema")
    ema_warmup_steps: int = option(100, "First step at which it moves.", ge=0, needs="reference.ema")
    ema_interval: int = option(10, "Steps between moves.", ge=1, needs="reference.ema")

    def problems(self) -> Iterator[str]:
        if self.kl_target and not self.kl_loss_coef:
            yield "reference.kl_target adapts reference.kl_loss_coef by multiplying, so start that above 0."


@dataclass(frozen=True)
class TeacherConfig:
    """Distillation: a teacher says how likely it finds each sampled token."""

    path: str | None = option(None, "The teacher's folder or hub name; unset is the reference, shown the label.")
    coef: float | None = option(None, "Weight of distillation; unset is 1 with teacher.path, and else 0.", ge=0)
    hint: str = option(
        "This is a right reply:\n{{ label }}\n\nNow reply in your own words.",
        "Jinja text that follows the question in the reference's prompt.",
        needs="distillation without teacher.path",
    )

    @property
    def weight(self) -> float:
        return float(self.path is not None) if self.coef is None else self.coef
