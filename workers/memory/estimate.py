"""The bytes that a rank's tensors take, if every record is as long as the longest and every reply reaches its limit.

The factors count what the stock blocks keep for the backward pass. Compiled blocks keep less.
`scripts/benchmarks/memory/counts.py` compares the sums with the tensors that the real code makes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil

from orarl.workers.backends import Backend
from orarl.workers.memory.shape import Shape
from orarl.workers.microbatches import Budget
from orarl.workers.weights import quantized

VLLM_WORKSPACE = 2e9  # its activations, logits and CUDA graphs while it is awake. A guess, as is the next
VLLM_ASLEEP = 1e9


@dataclass(frozen=True)
class Workload:
    """What a step asks of all ranks together. Lengths are in tokens. Without groups, nothing is trained."""

    prompt: int  # the longest that is trained on
    reply: int
    answered: tuple[int, int]  # the longest prompt and reply of all, with those of validation
    groups: int = 0
    samples: int = 1  # of a group
    rows: int = 1  # of a group, that are trained
    whole_groups: bool = False
    media: int = 0  # the features of the largest image or clip
    tools: bool = False


@dataclass(frozen=True)
class Job:
    """A model and its work, on one of `ranks` equal devices."""

    shape: Shape
    load: Workload
    backend: Backend
    size: int  # bytes of the compute type
    on_gpu: bool
    ranks: int = 1
    sharded: bool = False
    frozen: Sequence[tuple[Shape, bool]] = ()  # further models, and whether each has float32 masters
    vllm_ranks: int = 0  # of one engine; 0 is our own engine
    updates_once: bool = True  # per batch

    @property
    def keeps_prefill(self) -> bool:
        """Whether the update can use the graph of the engine's pass over the prompts."""
        one_module = self.shape.shares_prefix and not (self.sharded or self.vllm_ranks)
        return one_module and self.updates_once and self.load.groups * self.load.samples > 0


@dataclass(frozen=True)
class Estimate:
    """A job's memory, once it is chosen how its weights and activations are held."""

    job: Job
    checkpointing: bool
    offload: bool
    shards: int

    @property
    def groups(self) -> int:
        return ceil(self.job.load.groups / self.job.ranks)

    def group_tokens(self, rows: int) -> int:
        load = self.job.load
        return load.prompt * (1 if self.job.shape.shares_prefix else rows) + rows * load.reply

    @property
    def least_pass(self) -> int:
        return self.group_tokens(self.job.load.rows if self.job.load.whole_groups else 1)

    @property
    def step_tokens(self) -> int:
        return self.groups * self.group_tokens(self.job.load.rows)

    # Weights, and what the optimiser keeps.

    @property
    def _trained(self) -> int:
        return self.job.shape.trainable if self.groups else 0

    def _held(self, shape: Shape, trained: int, per_trained: int) -> float:
        """Trained weights take `per_trained` bytes, and in one process a copy in the compute type as well."""
        job = self.job
        plain: float = (shape.parameters - shape.quantized - trained) * job.size + trained * per_trained
        plain = plain / self.shards if job.sharded else plain + trained * job.size * (job.size < 4)
        return plain + shape.quantized * quantized.BYTES

    @property
    def _all_weights(self) -> float:
        others = (self._held(shape, shape.trainable * masters, 4) for shape, masters in self.job.frozen)
        return self._held(self.job.shape, self._trained, 12) + sum(others)

    @property
    def on_host(self) -> float:
        """What offloading moves: under FSDP2 all that is sharded, and in one process the optimiser's two moments."""
        job = self.job
        if not (self.offload and job.on_gpu):
            return 0
        return self._all_weights - job.shape.quantized * quantized.BYTES if job.sharded else 8 * self._trained

    @property
    def rest(self) -> float:
        """What the device holds between steps."""
        job = self.job
        engine = (VLLM_ASLEEP if job.on_gpu else self.least_vllm) if job.vllm_ranks else 0
        return self._all_weights - self.on_host + engine

    # Activations, per token.

    def _attention_block(self) -> float:
        shape, load, size, backend = self.job.shape, self.job.load, self.job.size, self.job.backend
        # A response's attention holds a copy of its prompt's keys and values, unless short ones share a call.
        calls = min(load.rows, ceil(load.rows * load.reply / 256)) if backend.bundles_responses else load.rows
        copies = 1 + shape.shares_prefix * calls * load.prompt / self.group_tokens(load.rows)
        attention = (
            2 * size * (shape.queries + copies * (shape.queries if backend.copies_keys_per_head else shape.keys))
        )
        head_norms = (4 + size) * (shape.queries + shape.keys) * shape.head_norms
        if size == 4 and not shape.lora and shape.shares_prefix and backend.has_lean_blocks(shape.config, shape.family):
            return attention + head_norms + 8 * (shape.hidden + shape.inner)
        return attention + head_norms + self._mlp() + 2 * size * shape.queries * bool(shape.recurrent_layers)

    def _mlp(self) -> float:
        """With the block's two norms."""
        shape, size = self.job.shape, self.job.size
        return 2 * shape.hidden * (4 + size + size * (not shape.lora)) + 4 * size * shape.inner

    def _recurrent_block(self) -> float:
        shape, size = self.job.shape, self.job.size
        fused = self.job.backend.packs_sequences
        rule = (
            6 * size * shape.recurrent_values if fused else 60 * shape.recurrent_values + 7000 * shape.recurrent_heads
        )
        return self._mlp() + 2 * size * shape.channels + rule

    @property
    def _block(self) -> float:
        return max(self._attention_block(), self._recurrent_block() * bool(self.job.shape.recurrent_layers))

    @property
    def _saved(self) -> float:
        """What all blocks keep for the backward pass."""
        shape, size = self.job.shape, self.job.size
        tower = size * shape.tower_layer * shape.trained_tower_layers * bool(self.job.load.media)
        if self.checkpointing:
            return tower + size * shape.hidden * (shape.layers + 4)
        blocks = shape.attention_layers * self._attention_block() + shape.recurrent_layers * self._recurrent_block()
        return tower + blocks

    @property
    def token_state(self) -> int:
        """A token's keys and values."""
        return 2 * self.job.size * self.job.shape.keys * self.job.shape.attention_layers

    @property
    def copy_share(self) -> float:
        """A token's keys and values, their gradient and attention's copy of them, as a share of a computed token."""
        return (
            min(1.0, 3 * self.token_state / (self._saved + self.token_state)) if self.job.shape.shares_prefix else 1.0
        )

    @property
    def row_state(self) -> int:
        """A row that is being decoded: its recurrent state, and its logits as they are drawn from."""
        shape = self.job.shape
        return 4 * shape.memory * (shape.recurrent_layers + 3) + 20 * shape.vocabulary

    # The phases.

    def longest_pass(self, budget: Budget) -> int:
        """What `microbatches.plan` makes of one group."""
        load = self.job.load
        return max(
            self.least_pass, min(max(budget.tokens, min(budget.most, 2 * load.prompt)), self.group_tokens(load.rows))
        )

    def update(self, budget: Budget, kept: int) -> float:
        """With the graph of `kept` prompt tokens. A pass has many short prompts, or one long one."""
        load, many, one = self.job.load, min(budget.tokens, self.step_tokens), self.longest_pass(budget)
        replies = load.rows * load.reply
        return max(self._pass(many, min(many, self.groups * replies), kept), self._pass(one, min(one, replies), kept))

    def _pass(self, tokens: int, replies: int, kept: int) -> float:
        job, shape, load, size = self.job, self.job.shape, self.job.load, self.job.size
        kept = min(kept, self.groups * load.prompt) * job.keeps_prefill
        saved = min(tokens + kept, self.step_tokens) * self._saved + 2 * kept * self.token_state

        at_once = min(replies, job.backend.head_rows(replies, shape.vocabulary))
        table = shape.vocabulary * shape.hidden * shape.trains_head
        head = shape.vocabulary * (12 * at_once + 3 * size * replies * (not shape.shares_prefix)) + size * table
        block = tokens * (self._block * self.checkpointing + 2 * size * shape.inner) + size * table
        tower = load.media * size * shape.tower_layer
        tables: float = table * (
            3 * size if not job.sharded else 0
        )  # the head's and the embedding's gradients, and their sum
        step = 8 * min(shape.largest, self._trained) * self.offload

        gradients = 4 * self._trained / self.shards * (not (job.sharded and self.on_host))
        if job.sharded:  # the root and two blocks are gathered, and their gradients are summed in float32
            share = self._trained / shape.parameters
            gradients += size * shape.outside_blocks + shape.block * (3 * size + 8 * share)
            tables = shape.outside_blocks * share * (size + 4)
        return self.rest + gradients + max(saved + max(head, block, tower), tables, step)

    def sampling(self, tokens: int, kept: int, prompts: int, rows: int, lengths: tuple[int, int]) -> float:
        """While our own engine decodes so many prompts, each with so many rows, of these `lengths`."""
        job, shape, (prompt, reply) = self.job, self.job.shape, lengths
        gathered = job.sharded * job.size * (shape.parameters - shape.quantized)
        kept = min(kept, self.groups * job.load.prompt) * job.keeps_prefill
        copies = ceil(rows / job.backend.lane_rows) + job.load.tools if shape.shares_prefix else rows
        lanes = prompts * (self.token_state * (copies * prompt + rows * reply) + rows * self.row_state)
        encoded = prompts * prompt * (1 if shape.shares_prefix else rows)
        tokens = max(prompt, min(tokens, encoded)) if shape.shares_prefix else encoded
        prefill = max(tokens * self._block / 2, job.load.media * job.size * shape.tower_layer)
        beside = max(lanes, encoded * self.token_state + prefill)
        return self.rest + gathered + kept * (self._saved + self.token_state) + beside

    @property
    def least_vllm(self) -> float:
        """With room for one row."""
        job = self.job
        tokens = sum(job.load.answered)
        return (job.size * job.shape.parameters + tokens * self.token_state) / job.vllm_ranks + VLLM_WORKSPACE
