"""Every config key. `--help` and docs/config.md are generated from this file."""

from dataclasses import dataclass, fields
from math import inf
from typing import Any

from orarl.config.options import option, section


@dataclass
class ModelConfig:
    path: str = option("HuggingFaceTB/SmolLM2-135M-Instruct", "Hub name or folder.")
    dtype: str = option(
        "auto",
        "Compute type; auto is bfloat16 on a GPU that has it, else float32. Master weights are always float32.",
        choices=("auto", "float32", "bfloat16"),
    )
    lora_rank: int = option(0, "LoRA rank; 0 trains the model's own weights.", ge=0)
    lora_alpha: float | None = option(None, "LoRA alpha; unset is twice the rank.", gt=0)
    lora_targets: list[str] = option([], "Linear modules that get an adapter, by name; empty is all but the head.")
    freeze: list[str] = option([], "Modules that do not train, as dotted names or patterns: embed_tokens, layers.0.")
    train_vision: bool = option(False, "Also train the vision tower. Its features are then not kept.")
    trust_remote_code: bool = option(False, "Run Python code that comes with the model.", free=True)


@dataclass
class DataConfig:
    train_files: Any = option(None, "Files, globs, folders or hf:NAME; unset is generated timelines.", free=True)
    val_files: Any = option(None, "The same; with your own training files, unset is no validation.", free=True)
    columns: dict[str, Any] = option({}, "Your column for each field, as in data.columns.prompt=Text.", free=True)
    task: str | None = option(None, "The task of rows that name none. It beats a guess from question_type.")
    prompts_per_step: int = option(4, "Prompts drawn per step.", ge=1)
    shuffle: bool = option(True, "Draw in random order; false is file order.")
    group_by_task: bool = option(False, "Each batch holds one problem_type or task; they take turns.")
    file_weights: list[float] = option([], "Each training file's share of the draws; empty draws all rows alike.")
    media_root: str | None = option(None, "Where relative media paths start; unset is each file's folder.", free=True)
    encoding: str = option("utf-8-sig", "Encoding of data files; the default is UTF-8, with or without a mark.")
    max_prompt_tokens: int = option(16384, "Training rows with a longer prompt are dropped and named.", ge=1)
    max_oracle_tokens: int = option(4096, "A longer oracle is not used.", ge=1)
    min_oracle_reward: Any = option(
        "auto", "An oracle that scores less is not used; auto is just above a wrong reply's score, and null keeps all."
    )
    oracle_template: str | None = option(None, "Jinja text over a row's fields, which writes its oracle.")
    format_prompt: str | None = option(None, "A Jinja file that replaces the task's instruction.")
    chat_template_kwargs: dict[str, Any] = option({}, "Passed to the chat template. Thinking is off unless set here.")

    @property
    def template_kwargs(self) -> dict[str, Any]:
        return {"enable_thinking": False, **self.chat_template_kwargs}


@dataclass
class MediaLimits:
    fps: float = option(2.0, "Frames taken per second of video; at least 4 in all.", gt=0)
    max_frames: int = option(128, "Most frames of a video.", ge=1)
    min_pixels: int = option(4096, "Least area of a frame or an image.", ge=1)
    max_pixels: int = option(786432, "Greatest area of a frame.", ge=1)
    total_pixels: int = option(8388608, "Greatest area of a video, summed over its pairs of frames.", ge=1)
    image_max_pixels: int = option(1048576, "Greatest area of an image.", ge=1)


@dataclass
class MediaConfig(MediaLimits):
    feature_cache_gb: float = option(2.0, "Host memory per rank for a frozen tower's features.", ge=0, free=True)
    max_failures: int = option(10, "Files that may break during the run; their draws are skipped.", ge=0, free=True)


@dataclass
class RolloutConfig:
    name: str = option("transformers", "Set by rollout=.", choices=("transformers", "vllm"), free=True)
    n: int = option(8, "Samples per prompt.", ge=1)
    max_new_tokens: int | None = option(
        None, "Token limit of a sample, tool output included; unset is the task's own, or the longest label's.", ge=1
    )
    temperature: float = option(1.0, "Applies to sampling and to every log-prob.", gt=0)
    top_p: float = option(1.0, "Nucleus mass when sampling. The loss is never cut.", gt=0, le=1)
    stop: list[str] = option([], "Strings that end a sample. They stay in it.")
    mask_truncated: bool = option(False, "Samples that hit the token limit carry no loss.")
    answer_cut: bool = option(False, "End each sample after its first boxed answer.")
    max_batch_rows: int = option(256, "Samples that a rank decodes at once.", ge=1, free=True)
    tensor_parallel: int = option(1, "vLLM: ranks per engine.", ge=1, free=True)
    gpu_memory_utilization: float = option(0.5, "vLLM: its share of each GPU.", gt=0, le=1, free=True)
    engine_kwargs: dict[str, Any] = option({}, "vLLM: further arguments to LLM().", free=True)


@dataclass
class RewardConfig:
    function: Any = option("task", "task, file.py:function or an import path; or a list of them, which is summed.")
    weights: list[float] = option([], "One weight per function; empty is 1 each.")
    kwargs: dict[str, Any] = option({}, "Keyword arguments for your functions.")
    verdict: str | None = option(
        None,
        "The function or component that is 1 or more for a right answer; unset is the task's, or accuracy.",
        free=True,
    )
    on_failure: str = option(
        "last",
        "A sample that cannot be scored ranks last, leaves its group (skip), scores 0 (zero) or ends the run (stop).",
        choices=("last", "skip", "zero", "stop"),
        free=True,
    )
    retries: int = option(2, "Further tries of a call that failed.", ge=0, le=5, free=True)
    timeout_s: float = option(30.0, "Time limit of one call, without its time in the queue.", gt=0, free=True)
    processes: int = option(2, "Processes for rewards; 0 runs them in the controller, with no limit.", ge=0, free=True)
    concurrency: int = option(32, "Calls of an async reward in flight at once.", ge=1, free=True)


@dataclass
class AlgorithmConfig:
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
    estimator: str = option("grpo", "Advantages: orarl, grpo, opmd or file.py:function.")
    estimator_args: dict[str, Any] = option({}, "Keyword arguments of your estimator.")
    loss: str = option("ppo", "ppo, dr_grpo, listwise, cross_entropy or file.py:function.")
    loss_args: dict[str, Any] = option({}, "Keyword arguments of your loss.")
    group_by: str = option("task", "What a group is, for estimator and filter.", choices=("task", "run", "step"))
    clip_low: float = option(0.2, "The PPO ratio is clipped at 1 minus this.", ge=0, lt=1)
    clip_high: float = option(0.2, "The PPO ratio is clipped at 1 plus this.", ge=0)
    dual_clip: float = option(3.0, "Largest ratio that counts for a negative advantage.", gt=1)

    oracle: bool = option(False, "Add each row's label to its group. On for orarl and sft.")
    directional_gain: bool = option(True, "OraRL: amplify the rows above the mean.")
    directional_gain_gamma: float = option(0.25, "OraRL: power of that gain.", gt=0)
    detached_oracle: bool = option(True, "OraRL: keep the oracle out of the baseline.")
    oracle_reward_gate_beta: float = option(2.0, "OraRL: power of the oracle's gate w.", gt=0)
    detached_oracle_advantage_scale: float = option(2.0, "OraRL: the oracle's advantage is this times w.", gt=0)
    detached_oracle_match_best_ratio: float = option(1.2, "OraRL: its cap, relative to the best policy row.", gt=0)
    detached_oracle_match_best_min: float = option(0.05, "OraRL: least value of that cap.", ge=0)
    detached_oracle_match_best_max: float = option(1.0, "OraRL: greatest value of that cap.", ge=0)
    selection: bool = option(True, "OraRL: train on a few rows per group.")
    selection_prune_ratio: float = option(0.5, "OraRL: K = floor(n * (1 - this)) rows are kept.", gt=0, lt=1)
    selection_positive_quota: int | None = option(None, "OraRL: positive rows kept; unset is (K - 1) // 2.", ge=0)
    selection_negative_quota: int | None = option(None, "OraRL: negative rows kept; unset is the rest.", ge=0)
    correction: bool = option(True, "OraRL: centre and rescale the kept advantages.")
    post_selection_rms_min_scale: float = option(0.25, "OraRL: least factor of that rescaling.", ge=0, le=1)

    epsilon: float = option(1e-6, "GRPO: added to the standard deviation.", gt=0)
    scale_rewards: bool = option(True, "GRPO: divide by the group's standard deviation.")
    baseline: str = option("mean", "OPMD: the group's baseline.", choices=("mean", "logavgexp"))
    tau: float = option(1.0, "OPMD: temperature of logavgexp.", gt=0)
    xdr_tau: float = option(0.05, "xDr: temperature of the row weights; inf is off.", ge=0, le=inf)
    seed_alpha: float = option(0.0417, "SEED: how much disagreement shrinks a group.", ge=0)
    length_normalize_policy: bool = option(False, "Listwise: use a row's mean log-prob, not its sum.")
    skip_zero_variance_groups: bool = option(False, "Listwise: leave out groups with equal rewards.")
    listwise_clip: bool = option(False, "Listwise: add the clipped sequence-ratio term.")
    listwise_clip_coef: float = option(1.0, "Listwise: weight of that term.", ge=0)
    listwise_clip_baseline: float | None = option(None, "Listwise: taken from w in that term; unset is 1/K.")

    variance_filter: bool = option(False, "Drop groups whose rewards, oracle included, hardly vary.")
    variance_threshold: float = option(0.0, "Groups with at most this variance are dropped.", ge=0)
    dynamic_sampling: bool = option(False, "Filter by variance, then draw more prompts until the batch is full.")
    max_refills: int = option(10, "Further draws that a step may make.", ge=1, free=True)
    allow_short_batch: bool = option(False, "When those run out, train on what there is.", free=True)


@dataclass
class MetaConfig:
    enabled: bool = option(False, "Replace both controllers by plain gradient steps.")
    method: str = option("analytic", "How the gradients are found.", choices=("analytic",))
    update_interval: int = option(1, "Updates between steps.", ge=1)
    lr: float = option(0.0, "Step size where the next two are 0.", ge=0)
    tau_lr: float = option(0.0, "Step size of tau.", ge=0)
    beta_lr: float = option(0.0, "Step size of beta.", ge=0)
    beta_grad_clip: float = option(0.0, "Limit on beta's gradient; 0 is none.", ge=0)


@dataclass
class MaxEntConfig:
    enabled: bool = option(False, "Reweight the policy rows of each group. On for orarl and listwise.")
    tau: float = option(1.0, "Lower favours the best row more; inf is off.", gt=0, le=inf)
    beta: float = option(0.0, "Weight of the reference log-prob.", ge=0)
    q_temperature: float = option(1.0, "Temperature of the target q.", gt=0)
    q_epsilon: float = option(1e-6, "Least mass of a row in q.", ge=0)
    length_normalize_ref: bool = option(True, "Use a row's mean reference log-prob, not its sum.")
    token_reweight: bool = option(False, "Multiply each weight by the row's length.")
    target_entropy: float | None = option(None, "Target of the normalised weight entropy.", gt=0, le=1)
    target_entropy_start: float | None = option(None, "That target at the start.", gt=0, le=1)
    target_entropy_final: float | None = option(None, "That target after the horizon.", gt=0, le=1)
    target_entropy_horizon: int = option(0, "Updates over which it moves.")
    tau_lr: float = option(0.0, "Step size of the tau controller.", ge=0)
    tau_warmup_steps: int = option(-1, "Updates before that controller starts.")
    tau_min: float = option(0.25, "Controllers keep tau at least this.", gt=0)
    tau_max: float = option(10.0, "Controllers keep tau at most this; 0 is no cap.", ge=0)
    kl_target: float = option(0.0, "KL that the beta controller aims for.", ge=0)
    kl_horizon: float = option(0.0, "Updates over which beta reacts.", ge=0)
    kl_ctl_step_size: float = option(0.0, "Limit on the relative KL error.", ge=0)
    follow_lr_schedule: bool = option(False, "Scale the controllers' step sizes by the learning-rate schedule.")
    overwrite_from_config: bool = option(False, "On resume, take tau and beta from here.", free=True)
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


@dataclass
class EntropyConfig:
    loss_coef: float = option(0.0, "Bonus in the loss per unit of token entropy / log(vocabulary).", ge=0)
    reward_coef: float = option(0.0, "Bonus in the reward for rows of higher entropy than their group.")
    mode: str = option(
        "exact",
        "Logged entropy; sample is -log p of the token. A loss bonus is always exact.",
        choices=("exact", "sample"),
        free=True,
    )
    kl_gate: bool = option(False, "Scale the loss bonus by how far KL is from its target.")
    kl_gate_target: float = option(0.04, "That target.", gt=0)
    kl_gate_gain: float = option(1.0, "Strength of the gate.", ge=0)
    trust_zone: bool = option(False, "No bonus at all above the target.")


@dataclass
class ReferenceConfig:
    kl_loss_coef: float = option(0.0, "Weight of the KL to the reference policy in the loss.", ge=0)
    kl_reward_coef: float = option(0.0, "Weight of the KL penalty in the reward.", ge=0)
    kl_target: float = option(0.0, "With the next two, adapts kl_loss_coef toward this KL.", ge=0)
    kl_horizon: float = option(0.0, "Updates over which it reacts.", ge=0)
    kl_ctl_step_size: float = option(0.0, "Limit on the relative KL error.", ge=0)
    ema: bool = option(False, "Let the reference follow the policy.")
    ema_decay: float = option(0.995, "Share of the old reference that is kept.", ge=0, le=1)
    ema_warmup_steps: int = option(100, "First step at which it moves.", ge=0)
    ema_interval: int = option(10, "Steps between moves.", ge=1)


@dataclass
class ActorConfig:
    lr: float | None = option(None, "AdamW learning rate; unset follows the model's size, LoRA and the method.", ge=0)
    lr_schedule: str = option("constant", "Its shape after warm-up.", choices=("constant", "linear", "cosine"))
    warmup_steps: int = option(0, "Steps of linear warm-up.", ge=0)
    min_lr_ratio: float = option(0.0, "Where a decay ends, relative to lr.", ge=0, le=1)
    schedule_steps: int | None = option(None, "Steps that the decay takes; unset is the run's length.", ge=1)
    betas: list[float] = option([0.9, 0.999], "AdamW betas.")
    weight_decay: float = option(0.0, "AdamW weight decay.", ge=0)
    max_grad_norm: float = option(1.0, "Gradient clip; inf is none.", gt=0, le=inf)
    mini_batches: int = option(1, "Optimiser steps per pass over a batch.", ge=1)
    passes: int = option(1, "Passes over each batch.", ge=1)
    importance_cap: float | None = option(
        None,
        "Weight tokens by actor / sampler probability, up to this; 0 is off. Unset is 2 where the two can differ: "
        "with vLLM, in bfloat16, or with workers.sampler_ranks.",
        ge=0,
    )
    micro_batch_tokens: int = option(2048, "Tokens per forward pass; a longer row runs alone.", ge=1, free=True)
    keep_prefill_tokens: int = option(2048, "Prompt tokens whose sampling pass the update reuses.", ge=0, free=True)
    gradient_checkpointing: bool = option(False, "Recompute each layer in the backward pass.", free=True)
    share_prefix: bool = option(True, "Compute a group's prompt once; false is the padded path.", free=True)
    max_skipped_updates: int = option(10, "Non-finite gradients in a row that end the run.", ge=1, free=True)


@dataclass
class WorkersConfig:
    name: str = option("local", "Set by workers=.", choices=("local", "ray"), free=True)
    world_size: int | None = option(None, "Ranks; unset is every GPU, or one per node without any.", ge=1, free=True)
    sampler_ranks: int = option(0, "Ray: so many of the ranks only sample, one step ahead of the update.", ge=0)
    address: str | None = option(None, "The Ray cluster to join; unset starts a private one.", free=True)
    cpu_offload: bool = option(False, "Ray: keep parameters and optimiser state in host memory.", free=True)
    timeout_s: float = option(1800.0, "Ray: how long a rank waits for the others.", gt=0, free=True)


@dataclass
class SamplerConfig:
    name: str = option("shuffle", "Set by sampler=.", choices=("shuffle", "mixture", "unlock"))
    start: int = option(0, "First training row, counted from 0 over all files.")
    end: int = option(-1, "The row after the last; -1 is all.", ge=-1)
    task_ids: list[int] = option([], "Exactly these rows, in place of that range.")
    length: int | None = option(None, "Train on this many of those rows, drawn once; with repeats if need be.", ge=1)
    initial_max_tool_calls: int = option(1, "Curriculum: the level at the start.", ge=0)
    final_max_tool_calls: int | None = option(None, "Curriculum: the level at the end; unset is the highest.", ge=0)
    fraction_at_start: float = option(0.25, "Curriculum: share of each level's rows in play at the start.", ge=0, le=1)
    fraction_at_end: float = option(1.0, "Curriculum: that share at the end.", ge=0, le=1)
    min_total_tasks: int = option(1, "Unlock: rows that are always in play, easiest first.", ge=0)
    mixture_sigma: float = option(0.5, "Mixture: spread over levels; 0 draws from the nearest one only.")
    mixture_min_prob_easiest: float = option(0.1, "Mixture: least share of the easiest level.", ge=0, le=1)


@dataclass
class ToolsConfig:
    functions: Any = option([], "file.py:function or an import path, or a list: offered to every row.")
    max_turns: int = option(5, "Assistant turns in an episode, the final one included.", ge=2)
    max_turn_tokens: int | None = option(None, "Token limit of one turn; unset is what the episode has left.", ge=1)
    max_output_tokens: int = option(512, "A tool's output is cut to this.", ge=1)
    timeout_s: float = option(10.0, "Time limit of one call, without its time in the queue.", gt=0, free=True)
    processes: int = option(2, "Processes per rank for sync tools; 0 runs them inline, with no limit.", ge=0, free=True)
    concurrency: int = option(32, "Calls of async tools in flight at once, per rank.", ge=1, free=True)


@dataclass
class ValidationConfig:
    before_training: bool = option(True, "Validate before step 1, logged as step 0.", free=True)
    greedy_only: bool = option(True, "False also samples k answers, for pass@k and mean@k.", free=True)
    k: int = option(8, "Samples per row for those.", ge=1, free=True)
    max_new_tokens: int | None = option(None, "Token limit of an answer; unset is the rollout's.", ge=1, free=True)
    max_frames: int | None = option(None, "In place of media.max_frames.", ge=1, free=True)
    fps: float | None = option(None, "In place of media.fps.", gt=0, free=True)
    min_pixels: int | None = option(None, "In place of media.min_pixels.", ge=1, free=True)
    max_pixels: int | None = option(None, "In place of media.max_pixels.", ge=1, free=True)
    total_pixels: int | None = option(None, "In place of media.total_pixels.", ge=1, free=True)
    segmenter: str | None = option(None, "orarl.evaluate: a SAM2 model, for cIoU, gIoU and J&F.", free=True)
    batch_size: int = option(64, "Rows per rank at a time.", ge=1, free=True)


@dataclass
class TrainerConfig:
    steps: int | None = option(
        None, "Length of the run. With neither this nor epochs it is one epoch.", ge=1, free=True
    )
    epochs: float | None = option(None, "Length of the run, in passes over the data.", gt=0, free=True)
    seed: int = option(42, "Seeds the draws, the samples and new weights.", ge=0)
    output_dir: str | None = option(None, "The run folder; unset names one in runs/ after the settings.", free=True)
    save_every: int = option(50, "Steps between checkpoints; 0 saves only at the end.", ge=0, free=True)
    save_minutes: float = option(
        30.0, "Also save after so long, which is all that a kill can cost; 0 is off.", ge=0, free=True
    )
    val_every: int = option(0, "Steps between validations; 0 is only at the start and end.", ge=0, free=True)
    keep_last: int = option(2, "Newest checkpoints that are kept.", ge=1, free=True)
    keep_best: bool = option(True, "Also save and keep the checkpoint with the best val/score.", free=True)
    export: str = option("last", "Which checkpoint model/ holds: last, best or a step number.", free=True)
    samples_every: int = option(1, "Steps between files in samples/; 0 writes none for training.", ge=0, free=True)
    dry_run: bool = option(False, "Check everything and print the plan; load no weights, write no run.", free=True)
    trackers: list[str] = option([], "Also log metrics to any of tensorboard, wandb and mlflow.", free=True)
    project: str = option("orarl", "The W&B project, and the MLflow experiment.", free=True)
    sidecar: bool = option(False, "Also write each step's rows as a table in rich_completions/.", free=True)


@dataclass
class Config:
    model: ModelConfig = section(ModelConfig)
    data: DataConfig = section(DataConfig)
    media: MediaConfig = section(MediaConfig)
    rollout: RolloutConfig = section(RolloutConfig)
    reward: RewardConfig = section(RewardConfig)
    algorithm: AlgorithmConfig = section(AlgorithmConfig)
    maxent: MaxEntConfig = section(MaxEntConfig)
    entropy: EntropyConfig = section(EntropyConfig)
    reference: ReferenceConfig = section(ReferenceConfig)
    actor: ActorConfig = section(ActorConfig)
    workers: WorkersConfig = section(WorkersConfig)
    sampler: SamplerConfig = section(SamplerConfig)
    tools: ToolsConfig = section(ToolsConfig)
    validation: ValidationConfig = section(ValidationConfig)
    trainer: TrainerConfig = section(TrainerConfig)

    def __post_init__(self) -> None:
        self.given: frozenset[str] = frozenset()  # the keys that the user set, on the command line or in a recipe

    @property
    def samples(self) -> bool:
        """Whether the method has rows besides oracles: from the rollout, or from a user's stage in its place."""
        return [stage for stage in self.algorithm.collect if stage != "media"][:1] != ["oracle"]

    @property
    def lr(self) -> float:
        """Opening the model's config fills it in where it was unset."""
        assert self.actor.lr is not None
        return self.actor.lr

    @property
    def max_new_tokens(self) -> int:
        """The rollout's limit. Loading the data fills it in where it was unset."""
        assert self.rollout.max_new_tokens is not None
        return self.rollout.max_new_tokens

    def media_limits(self, validation: bool) -> MediaLimits:
        names = [field.name for field in fields(MediaLimits)]
        own = {name: getattr(self.validation, name, None) if validation else None for name in names}
        return MediaLimits(**{name: own[name] or getattr(self.media, name) for name in names})

    @property
    def needs_reference(self) -> bool:
        gated = self.entropy.kl_gate and self.entropy.loss_coef > 0
        penalised = self.reference.kl_loss_coef > 0 or self.reference.kl_reward_coef > 0
        return self.maxent.needs_reference or gated or penalised

    @property
    def on_policy(self) -> bool:
        """Whether a batch makes one optimiser step, so that its old log-probs are the new ones."""
        return self.actor.mini_batches * self.actor.passes == 1
