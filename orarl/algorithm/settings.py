"""The settings of the methods: under `algorithm.`, `maxent.`, `entropy.`, `reference.` and `teacher.`."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import inf
from typing import Any

from orarl import plugins
from orarl.options import Feature, option, section


@dataclass(frozen=True)
class AlgorithmConfig:
    """The settings of a method: its stages, its advantages and its loss."""

    name: str = option("orarl", "The method's name. Choosing a method with algorithm= sets it.")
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
        "The stages that lead from prompts to scored rows. A stage whose settings are off is left out.",
    )
    stages: list[str] = option(
        ["advantage", "maxent"],
        "The stages that lead from scored rows to the update. Name a custom one as file.py:name.",
    )
    stage_args: dict[str, Any] = option({}, "The keyword arguments of your stages, under each stage's name.")
    estimator: str = option(
        "grpo", "The advantage estimator: orarl, grpo, opmd, rloo, reinforce_pp or file.py:function."
    )
    estimator_args: dict[str, Any] = option({}, "The keyword arguments of your estimator.")
    loss: str = option(
        "ppo",
        "The loss: ppo, dr_grpo, gspo, cispo, luffy, likelihood, distill, listwise, cross_entropy or file.py:function.",
    )
    aggregation: str | None = option(
        None,
        "How the tokens' losses are averaged. If it is unset, each loss averages as its paper does.",
        choices=("token-mean", "seq-mean-token-mean", "seq-mean-token-sum", "seq-mean-token-sum-norm"),
        needs=Feature.TOKEN_LOSS,
    )
    loss_args: dict[str, Any] = option({}, "The keyword arguments of your loss.")
    terms: list[str] = option([], "Further terms that are added to the loss, each as file.py:function.")
    term_args: dict[str, Any] = option({}, "The keyword arguments of your terms, under each term's name.")
    group_by: str = option(
        "task", "Which rows form a group, for the estimator and the variance filter.", choices=("task", "run", "step")
    )
    clip_low: float = option(
        0.2, "The PPO ratio is clipped from below at 1 minus this.", ge=0, lt=1, needs=Feature.CLIPPED_LOSS
    )
    clip_high: float = option(
        0.2, "The PPO ratio is clipped from above at 1 plus this.", ge=0, needs=Feature.CLIPPED_LOSS
    )
    dual_clip: float = option(
        3.0, "For a negative advantage, the PPO ratio counts as at most this.", gt=1, needs=Feature.PPO_LOSS
    )
    cispo_cap: float = option(5.0, "CISPO caps a token's importance weight at this.", ge=1, needs=Feature.CISPO_LOSS)
    luffy_gamma: float = option(
        0.1, "LUFFY counts an oracle's token of probability p as p / (p + this).", gt=0, needs=Feature.LUFFY_LOSS
    )
    overlong_share: float = option(
        0.0, "DAPO's length penalty rises from 0 to 1 over this last share of the token limit.", ge=0, le=1
    )

    oracle: bool = option(
        False, "Add each record's label to its group as an oracle row. It is on for auto, orarl, luffy and sft."
    )
    directional_gain: bool = option(
        True,
        "Amplify the advantages above the group's mean, by OraRL's directional gain.",
        needs=Feature.ORARL_ESTIMATOR,
    )
    directional_gain_gamma: float = option(
        0.25, "The exponent of OraRL's directional gain.", gt=0, needs=Feature.ORARL_ESTIMATOR
    )
    detached_oracle: bool = option(
        True, "Keep the oracle out of the group's baseline, as OraRL does.", needs=Feature.ORARL_ESTIMATOR
    )
    oracle_reward_gate_beta: float = option(
        2.0, "The exponent of the gate w on the oracle's advantage.", gt=0, needs=Feature.ORARL_ESTIMATOR
    )
    detached_oracle_advantage_scale: float = option(
        2.0, "The oracle's advantage is this times the gate w, up to a cap.", gt=0, needs=Feature.ORARL_ESTIMATOR
    )
    detached_oracle_match_best_ratio: float = option(
        1.2,
        "The cap on the oracle's advantage is this times the best policy row's advantage.",
        gt=0,
        needs=Feature.ORARL_ESTIMATOR,
    )
    detached_oracle_match_best_min: float = option(
        0.05, "The cap on the oracle's advantage is at least this.", ge=0, needs=Feature.ORARL_ESTIMATOR
    )
    detached_oracle_match_best_max: float = option(
        1.0, "The cap on the oracle's advantage is at most this.", ge=0, needs=Feature.ORARL_ESTIMATOR
    )
    selection: bool = option(
        True, "Train on only a few rows of each group, by OraRL's selection.", needs=Feature.SELECTION_STAGE
    )
    selection_prune_ratio: float = option(
        0.5, "Selection keeps K = floor(n * (1 - this)) rows of each group.", gt=0, lt=1, needs=Feature.SELECTION_STAGE
    )
    selection_positive_quota: int | None = option(
        None,
        "How many rows of positive advantage selection keeps. If it is unset, it keeps (K - 1) // 2.",
        ge=0,
        needs=Feature.SELECTION_STAGE,
    )
    selection_negative_quota: int | None = option(
        None,
        "How many rows of negative advantage selection keeps. If it is unset, they fill the other slots.",
        ge=0,
        needs=Feature.SELECTION_STAGE,
    )
    correction: bool = option(
        True,
        "Centre and rescale the advantages after selection, by OraRL's correction.",
        needs=Feature.CORRECTION_STAGE,
    )
    post_selection_rms_min_scale: float = option(
        0.25, "The correction scales a group's advantages by at least this.", ge=0, le=1, needs=Feature.CORRECTION_STAGE
    )

    epsilon: float = option(
        1e-6,
        "GRPO adds this to the group's standard deviation before it divides.",
        gt=0,
        needs=Feature.GRPO_OR_ORARL_ESTIMATOR,
    )
    scale_rewards: bool = option(
        True, "Divide GRPO's advantages by the group's standard deviation.", needs=Feature.GRPO_OR_ORARL_ESTIMATOR
    )
    baseline: str = option(
        "mean",
        "The baseline that OPMD subtracts from a group's rewards.",
        choices=("mean", "logavgexp"),
        needs=Feature.OPMD_ESTIMATOR,
    )
    tau: float = option(1.0, "The temperature of OPMD's logavgexp baseline.", gt=0, needs=Feature.OPMD_ESTIMATOR)
    xdr_tau: float = option(
        0.05, "The temperature of xDr's row weights. inf turns them off.", ge=0, le=inf, needs=Feature.XDR_STAGE
    )
    seed_alpha: float = option(
        0.0417,
        "How much SEED shrinks the advantages of a group whose responses disagree.",
        ge=0,
        needs=Feature.SEED_STAGE,
    )
    length_normalize_policy: bool = option(
        False, "Use a row's mean log-prob in the listwise loss, and not its sum.", needs=Feature.LISTWISE_LOSS
    )
    skip_zero_variance_groups: bool = option(
        False, "Leave the groups with equal rewards out of the listwise loss.", needs=Feature.LISTWISE_LOSS
    )
    listwise_clip: bool = option(
        False, "Add a clipped term on sequence ratios to the listwise loss.", needs=Feature.LISTWISE_LOSS
    )
    listwise_clip_coef: float = option(
        1.0, "The weight of the listwise loss's clipped term.", ge=0, needs=Feature.LISTWISE_LOSS
    )
    listwise_clip_baseline: float | None = option(
        None,
        "The clipped term subtracts this from each row's weight. If it is unset, it subtracts 1/K.",
        needs=Feature.LISTWISE_LOSS,
    )

    variance_filter: bool = option(False, "Drop groups whose rewards, oracle included, hardly vary.")
    variance_threshold: float = option(
        0.0, "Groups with at most this variance are dropped.", ge=0, needs=Feature.VARIANCE_FILTER
    )
    dynamic_sampling: bool = option(False, "Filter by variance, then draw more prompts until the batch is full.")
    max_refills: int = option(
        10,
        "How many further batches dynamic sampling may draw in one step.",
        ge=1,
        free=True,
        needs=Feature.DYNAMIC_SAMPLING,
    )
    allow_short_batch: bool = option(
        False,
        "Train on a smaller batch when dynamic sampling has used up its draws.",
        free=True,
        needs=Feature.DYNAMIC_SAMPLING,
    )

    def problems(self) -> Iterator[str]:
        """Yield a message for each combination of these settings that cannot work."""
        stages = [*self.collect, *self.stages]
        custom_stages = {plugins.short_name(stage) for stage in stages if plugins.is_import_path(stage)}
        if self.detached_oracle_match_best_min > self.detached_oracle_match_best_max:
            yield (
                f"algorithm.detached_oracle_match_best_min={self.detached_oracle_match_best_min} is above the max, "
                f"{self.detached_oracle_match_best_max}. Lower it."
            )
        if self.group_by != "task" and (self.estimator == "orarl" or not custom_stages):
            yield (
                f"algorithm.group_by={self.group_by} needs a stage of your own that emits a row per turn, with run_id "
                "and turn columns, and an estimator other than orarl. Use task."
            )
        corrects = "correction" in stages and self.correction and self.oracle
        if corrects and self.estimator != "orarl":
            yield f"algorithm.estimator={self.estimator} has no correction. Set algorithm.correction=false."
        adds_oracles = "oracle" in stages and self.oracle
        if not (custom_stages or "rollout" in stages or adds_oracles):
            yield f"algorithm={self.name} with algorithm.oracle=false has no rows to train on. Set it to true."
        yield from self._unused_arguments(custom_stages)

    def _unused_arguments(self, custom_stages: set[str]) -> Iterator[str]:
        for name in self.stage_args:
            if name not in custom_stages:
                yield f"algorithm.stage_args.{name} is not one of your stages. Add it to algorithm.stages."
        custom_terms = {plugins.short_name(term) for term in self.terms}
        for name in self.term_args:
            if name not in custom_terms:
                yield f"algorithm.term_args.{name} is not one of your terms. Add it to algorithm.terms."
        if self.estimator_args and not plugins.is_import_path(self.estimator):
            yield "algorithm.estimator_args is for your own estimator. Built-in ones have their own keys; see --help."
        if self.loss_args and not plugins.is_import_path(self.loss):
            yield "algorithm.loss_args is for your own loss. Built-in ones have their own keys; see --help."

    @property
    def compares_rows(self) -> bool:
        """Whether the method compares the rows of a group, so that a group of one sample would teach nothing."""
        whitens_over_batch = self.estimator == "reinforce_pp" and "advantage" in self.stages
        return self.loss != "distill" and not whitens_over_batch

    @property
    def uses_reward(self) -> bool:
        """Whether training needs rewards. If only a teacher scores, its records need neither a label nor a task."""
        return self.loss != "distill" or "reward" in self.collect or self.oracle

    @property
    def samples(self) -> bool:
        """Whether the method has rows besides oracles, from the rollout or from a user's stage in its place."""
        for stage in self.collect:
            if stage != "media":  # which only loads the prompts' images and videos
                return stage != "oracle"
        return True


@dataclass(frozen=True)
class MetaConfig:
    """Gradient steps on MaxEnt's tau and beta, in place of its controllers."""

    enabled: bool = option(False, "Replace the controllers of tau and beta by plain gradient steps.")
    method: str = option("analytic", "How the gradients are found.", choices=("analytic",), needs=Feature.MAXENT_META)
    update_interval: int = option(
        1, "The number of updates between two gradient steps on tau and beta.", ge=1, needs=Feature.MAXENT_META
    )
    lr: float = option(0.0, "The step size that is used where tau_lr or beta_lr is 0.", ge=0, needs=Feature.MAXENT_META)
    tau_lr: float = option(0.0, "The step size for tau.", ge=0, needs=Feature.MAXENT_META)
    beta_lr: float = option(0.0, "The step size for beta.", ge=0, needs=Feature.MAXENT_META)
    beta_grad_clip: float = option(
        0.0, "The gradient of beta is clipped at this. 0 means no clipping.", ge=0, needs=Feature.MAXENT_META
    )


@dataclass(frozen=True)
class MaxEntConfig:
    """How MaxEnt weights the rows of a group, and how its controllers steer that."""

    enabled: bool = option(False, "Reweight the policy rows of each group. It is on for orarl and listwise.")
    tau: float = option(
        1.0,
        "The temperature of the weights. A lower one favours the best row more, and inf turns them off.",
        gt=0,
        le=inf,
        needs=Feature.MAXENT,
    )
    beta: float = option(
        0.0, "How much a row's log-prob under the reference model counts toward its weight.", ge=0, needs=Feature.MAXENT
    )
    q_temperature: float = option(1.0, "The temperature of the target distribution q.", gt=0, needs=Feature.MAXENT)
    q_epsilon: float = option(1e-6, "Every row has at least this probability in q.", ge=0, needs=Feature.MAXENT)
    length_normalize_ref: bool = option(True, "Use a row's mean reference log-prob, not its sum.", needs=Feature.MAXENT)
    token_reweight: bool = option(False, "Multiply each weight by the row's length.", needs=Feature.MAXENT)
    target_entropy: float | None = option(
        None,
        "The target entropy of a group's K weights, as a share of ln K. Divide a target in nats by ln K.",
        gt=0,
        le=1,
        needs=Feature.MAXENT,
    )
    target_entropy_start: float | None = option(
        None, "The target entropy at the start, as nats / ln K.", gt=0, le=1, needs=Feature.MAXENT
    )
    target_entropy_final: float | None = option(
        None, "The target entropy after the horizon, as nats / ln K.", gt=0, le=1, needs=Feature.MAXENT
    )
    target_entropy_horizon: int = option(
        0, "The number of updates over which the target entropy moves.", needs=Feature.MAXENT
    )
    tau_lr: float = option(0.0, "The step size of the tau controller.", ge=0, needs=Feature.MAXENT)
    tau_warmup_steps: int = option(-1, "The number of updates before the tau controller starts.", needs=Feature.MAXENT)
    tau_min: float = option(0.25, "The controllers keep tau at or above this.", gt=0, needs=Feature.MAXENT)
    tau_max: float = option(
        10.0, "The controllers keep tau at or below this. 0 means no cap.", ge=0, needs=Feature.MAXENT
    )
    kl_target: float = option(0.0, "The KL that the beta controller aims for.", ge=0, needs=Feature.MAXENT)
    kl_horizon: float = option(0.0, "The number of updates over which beta reacts.", ge=0, needs=Feature.MAXENT)
    kl_ctl_step_size: float = option(
        0.0, "The controller clips the relative error of the KL at this.", ge=0, needs=Feature.MAXENT
    )
    follow_lr_schedule: bool = option(
        False, "Scale the controllers' step sizes by the learning-rate schedule.", needs=Feature.MAXENT
    )
    overwrite_from_config: bool = option(
        False,
        "On resume, take tau and beta from the config, and not from the checkpoint.",
        free=True,
        needs=Feature.MAXENT,
    )
    meta: MetaConfig = section(MetaConfig)

    @property
    def active(self) -> bool:
        """Whether MaxEnt changes any weight."""
        return self.enabled and self.tau < inf

    @property
    def entropy_ends(self) -> tuple[float | None, float | None]:
        """The target entropy at the start and at the end. Each falls back on `target_entropy`."""
        start = self.target_entropy_start or self.target_entropy
        final = self.target_entropy_final or self.target_entropy
        return start, final

    @property
    def needs_reference(self) -> bool:
        """Whether the weights or their controller read the reference model's log-probs."""
        return self.active and (self.beta > 0 or self.kl_target > 0)

    def problems(self) -> Iterator[str]:
        """Yield a message for each combination of these settings that cannot work."""
        if not self.active:
            return
        if self.entropy_ends.count(None) == 1:
            yield "Only one of maxent.target_entropy_start and _final is known. Set both, or maxent.target_entropy."
        if 0 < self.tau_max < self.tau_min:
            yield f"maxent.tau_max={self.tau_max} is below maxent.tau_min={self.tau_min}. Raise it; 0 is no cap."
        controls_beta = min(self.kl_target, self.kl_horizon, self.kl_ctl_step_size) > 0
        if controls_beta and self.beta == 0 and not self.meta.enabled:
            yield "The beta controller multiplies, so maxent.beta=0 can never move. Start it above 0."


@dataclass(frozen=True)
class EntropyConfig:
    """Bonuses for entropy, in the loss or in the reward."""

    loss_coef: float = option(
        0.0, "The weight of the entropy bonus in the loss, per unit of token entropy / log(vocabulary).", ge=0
    )
    reward_coef: float = option(0.0, "The weight of a reward bonus for rows of higher entropy than their group.")
    mode: str = option(
        "exact",
        "Which entropy is logged. sample is -log p of the token. A bonus in the loss is always exact.",
        choices=("exact", "sample"),
        free=True,
    )
    kl_gate: bool = option(False, "Scale the loss bonus by how far KL is from its target.", needs=Feature.ENTROPY_LOSS)
    kl_gate_target: float = option(0.04, "The KL target of the gate.", gt=0, needs=Feature.ENTROPY_KL_GATE)
    kl_gate_gain: float = option(1.0, "How strongly the gate reacts to KL.", ge=0, needs=Feature.ENTROPY_KL_GATE)
    trust_zone: bool = option(
        False, "Give no entropy bonus at all while KL is above its target.", needs=Feature.ENTROPY_KL_GATE
    )


@dataclass(frozen=True)
class ReferenceConfig:
    """How the policy is held near the reference model, and how that model moves."""

    kl_loss_coef: float = option(0.0, "The weight of the KL to the reference model in the loss.", ge=0)
    kl_reward_coef: float = option(0.0, "The weight of the KL penalty in the reward.", ge=0)
    kl_target: float = option(
        0.0, "Adapt kl_loss_coef so that KL approaches this. It also needs kl_horizon and kl_ctl_step_size.", ge=0
    )
    kl_horizon: float = option(
        0.0, "The number of updates over which kl_loss_coef reacts.", ge=0, needs=Feature.REFERENCE_KL_TARGET
    )
    kl_ctl_step_size: float = option(
        0.0, "The controller clips the relative error of the KL at this.", ge=0, needs=Feature.REFERENCE_KL_TARGET
    )
    ema: bool = option(False, "Make the reference model an exponential moving average of the policy.")
    ema_decay: float = option(
        0.995, "The share of the old reference weights that each move keeps.", ge=0, le=1, needs=Feature.REFERENCE_EMA
    )
    ema_warmup_steps: int = option(
        100, "The first step at which the reference model moves.", ge=0, needs=Feature.REFERENCE_EMA
    )
    ema_interval: int = option(
        10, "The number of steps between two moves of the reference model.", ge=1, needs=Feature.REFERENCE_EMA
    )

    def problems(self) -> Iterator[str]:
        """Yield a message for each combination of these settings that cannot work."""
        if self.kl_target and not self.kl_loss_coef:
            yield "reference.kl_target adapts reference.kl_loss_coef by multiplying, so start that above 0."


@dataclass(frozen=True)
class TeacherConfig:
    """Distillation: a teacher says how likely it finds each sampled token."""

    path: str | None = option(
        None, "The teacher's folder or hub name. If it is unset, the reference model teaches, and sees the label."
    )
    coef: float | None = option(
        None, "The weight of distillation. If it is unset, it is 1 with teacher.path, and 0 without.", ge=0
    )
    hint: str = option(
        "This is a right reply:\n{{ label }}\n\nNow reply in your own words.",
        "The Jinja text that follows the question when the reference model is the teacher.",
        needs=Feature.SELF_DISTILLATION,
    )

    @property
    def weight(self) -> float:
        """The weight of the distillation term, which is 0 if there is none."""
        if self.coef is not None:
            return self.coef
        return 0.0 if self.path is None else 1.0
