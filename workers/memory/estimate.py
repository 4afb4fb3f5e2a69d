"""Estimate the bytes of a rank's tensors in the worst case: each prompt is the longest, and each response its limit.

The factors count the tensors that transformers' blocks keep for the backward pass. Compiled blocks keep less.
`scripts/benchmarks/memory/counts.py` compares the sums with the tensors that the real code makes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

from orarl.workers.backends import Backend
from orarl.workers.memory.shape import ModelShape
from orarl.workers.microbatches import Budget
from orarl.workers.weights.quantized import BYTES_PER_VALUE as NF4_BYTES

FLOAT32_BYTES = 4
MOMENT_BYTES = 2 * FLOAT32_BYTES  # AdamW's two moments of one weight
BUNDLE_TOKENS = 256  # short responses share an attention call, up to this many tokens

# Both of these are guesses.
VLLM_WORKSPACE_BYTES = 2e9  # its activations, logits and CUDA graphs while it is awake
VLLM_ASLEEP_BYTES = 1e9


@dataclass(frozen=True)
class Workload:
    """What one step asks of all ranks together. Lengths are in tokens."""

    prompt_tokens: int  # the longest that is trained on
    response_tokens: int  # the longest that is trained on
    longest_sampled: tuple[int, int]  # the longest prompt and response of all, including those of validation
    groups: int = 0  # 0 means that nothing is trained
    samples: int = 1  # the responses that are sampled for a group
    rows: int = 1  # the rows of a group that are trained on
    whole_groups: bool = False  # whether the loss needs all rows of a group in one micro-batch
    media: int = 0  # the feature tokens of the largest image or video
    tools: bool = False  # whether any episode has several turns
    responses: int = 0  # that the whole job may generate


class FrozenShape(NamedTuple):
    """A frozen model that has separate weights."""

    shape: ModelShape
    has_masters: bool  # a model that moves by EMA holds its trainable weights in float32


@dataclass(frozen=True)
class Job:
    """A model and its workload, on one of `ranks` equal devices."""

    shape: ModelShape
    workload: Workload
    backend: Backend
    dtype_bytes: int  # of the compute dtype
    on_gpu: bool
    ranks: int = 1
    sharded: bool = False
    frozen: Sequence[FrozenShape] = ()
    vllm_ranks: int = 0  # that share one vLLM engine. 0 stands for the transformers engine
    on_policy: bool = True  # whether a batch makes a single optimiser step

    @property
    def keeps_prefill(self) -> bool:
        """Whether the update can reuse the autograd graph of the rollout's prefill."""
        if self.sharded or self.vllm_ranks:
            return False
        return self.shape.shares_prefix and self.on_policy and self.workload.groups * self.workload.samples > 0


@dataclass(frozen=True)
class Estimate:
    """A job's memory under one strategy for holding its weights and activations. All results are for one rank."""

    job: Job
    checkpointing: bool
    offload: bool
    shards: int  # the ranks that share one copy of the weights

    @property
    def holds_frozen_whole(self) -> bool:
        """Whether the rank is one of several, and still never gathers its frozen weights."""
        return self.job.sharded and self.shards == 1 and not self.offload

    # Counts of tokens

    @property
    def groups(self) -> int:
        """The groups that a rank trains on in one step."""
        return ceil(self.job.workload.groups / self.job.ranks)

    def group_tokens(self, rows: int) -> int:
        """Return the tokens of one prompt with this many responses."""
        workload = self.job.workload
        prompt_copies = 1 if self.job.shape.shares_prefix else rows
        return workload.prompt_tokens * prompt_copies + rows * workload.response_tokens

    @property
    def step_tokens(self) -> int:
        """The tokens that a rank trains on in one step."""
        return self.groups * self.group_tokens(self.job.workload.rows)

    @property
    def min_micro_batch_tokens(self) -> int:
        """The tokens of the smallest micro-batch that the loss allows."""
        workload = self.job.workload
        return self.group_tokens(workload.rows if workload.whole_groups else 1)

    def one_group_micro_batch_tokens(self, budget: Budget) -> int:
        """Return the tokens of the largest micro-batch that the scorer cuts from a single group."""
        workload = self.job.workload
        limit = budget.limit_for(workload.prompt_tokens)
        return max(self.min_micro_batch_tokens, min(limit, self.group_tokens(workload.rows)))

    # Bytes in each phase of a step

    @property
    def at_rest(self) -> float:
        """The bytes that the device holds between steps."""
        engine = 0.0
        if self.job.vllm_ranks:
            engine = VLLM_ASLEEP_BYTES if self.job.on_gpu else self.min_vllm  # on CPU, vLLM never sleeps
        return self._all_weights - self.on_host + engine

    @property
    def on_host(self) -> float:
        """The bytes that offloading moves: under FSDP2 all that is sharded, and else the optimiser's moments."""
        job = self.job
        if not (self.offload and job.on_gpu):
            return 0
        if job.sharded:
            return self._all_weights - job.shape.quantized * NF4_BYTES
        return MOMENT_BYTES * self._trained_parameters

    @property
    def pinned(self) -> float:
        """The host memory that a rank locks: what it offloads, and the frozen weights of a sleeping vLLM."""
        job = self.job
        offloaded = self.on_host * job.shape.pinned / max(1, job.shape.trainable)
        if job.on_gpu and job.vllm_ranks and job.shape.lora:
            return offloaded + job.dtype_bytes * job.shape.parameters / job.vllm_ranks
        return offloaded

    @property
    def min_vllm(self) -> float:
        """The bytes that vLLM needs while it is awake, with a cache for one row."""
        return self.vllm_bytes(rows=1)

    def vllm_bytes(self, rows: int) -> float:
        """Return the bytes that vLLM needs in order to decode so many rows of one prompt to their limit."""
        job = self.job
        prompt_length, response_length = job.workload.longest_sampled
        cache = (prompt_length + rows * response_length) * self._kv_per_token + rows * self.vllm_state_per_row
        return (job.dtype_bytes * job.shape.parameters + cache) / job.vllm_ranks + VLLM_WORKSPACE_BYTES

    @property
    def vllm_state_per_row(self) -> int:
        """The recurrent state that vLLM sets aside for each row that it may run, twice, as it also caches one."""
        shape = self.job.shape
        return 2 * FLOAT32_BYTES * shape.recurrent_state * shape.recurrent_layers

    def sampling(
        self, micro_batch_tokens: int, kept_tokens: int, prompts: int, rows: int, lengths: tuple[int, int]
    ) -> float:
        """Return the peak while the transformers engine decodes `rows` rows for each of `prompts` prompts.

        `lengths` are those of a prompt and of a response. The graph of `kept_tokens` prompt tokens is held meanwhile.
        """
        job = self.job
        shape = job.shape
        prompt_length, response_length = (length + -length % job.backend.decode_width_multiple for length in lengths)
        if shape.shares_prefix:
            prompt_copies = 2 if job.workload.tools else 1  # with tools, one more copy waits for the next turn
            prompt_tokens = prompts * prompt_length
            prefill_tokens = max(prompt_length, min(micro_batch_tokens, prompt_tokens))
        else:
            prompt_copies = rows
            prompt_tokens = prompts * prompt_length * rows
            prefill_tokens = prompt_tokens

        prefill_activations = max(prefill_tokens * self._largest_block_per_token / 2, self._tower_layer)
        prefilling = prompt_tokens * self._kv_per_token + prefill_activations
        cached_tokens = prompt_copies * prompt_length + rows * response_length
        decoding = prompts * (self._kv_per_token * cached_tokens + rows * self._per_decoded_row)

        gathered_weights = job.dtype_bytes * (shape.parameters - shape.quantized) if job.sharded else 0
        if self.holds_frozen_whole:
            gathered_weights = job.dtype_bytes * self._trained_parameters
        kept_graph = self._usable_kept_tokens(kept_tokens) * (self._saved_per_token + self._kv_per_token)
        return self.at_rest + gathered_weights + kept_graph + max(decoding, prefilling)

    def updating(self, budget: Budget, kept_tokens: int) -> float:
        """Return the peak of the update, whose largest micro-batch has either many short prompts or one long one."""
        workload = self.job.workload
        group_responses = workload.rows * workload.response_tokens
        many_prompts = min(budget.tokens, self.step_tokens)
        one_prompt = self.one_group_micro_batch_tokens(budget)
        return max(
            self._micro_batch_peak(many_prompts, min(many_prompts, self.groups * group_responses), kept_tokens),
            self._micro_batch_peak(one_prompt, min(one_prompt, group_responses), kept_tokens),
        )

    @property
    def shared_prefix_cost(self) -> float:
        """What a token of a shared prefix costs each further prompt, as a share of a token that is computed.

        That prompt holds only the token's keys and values, their gradient, and attention's copy of them.
        """
        if not self.job.shape.shares_prefix:
            return 1.0
        return min(1.0, 3 * self._kv_per_token / (self._saved_per_token + self._kv_per_token))

    def _micro_batch_peak(self, tokens: int, response_tokens: int, kept_tokens: int) -> float:
        """Return the peak over a micro-batch's forward and backward passes, and the optimiser's step."""
        job = self.job
        shape = job.shape
        size = job.dtype_bytes
        kept_tokens = self._usable_kept_tokens(kept_tokens)
        saved = min(tokens + kept_tokens, self.step_tokens) * self._saved_per_token
        saved += 2 * kept_tokens * self._kv_per_token  # the kept keys and values, and their gradients

        # On top of the saved activations, one of the head, a block and the vision tower is at work.
        head_gradient = size * shape.vocabulary * shape.hidden if shape.trains_head else 0
        chunk_tokens = min(response_tokens, job.backend.head_rows(response_tokens, shape.vocabulary))
        logits = 3 * FLOAT32_BYTES * chunk_tokens * shape.vocabulary
        if not shape.shares_prefix:  # the padded path has the logits of all response tokens at once
            logits += 3 * size * response_tokens * shape.vocabulary
        recomputed = self._largest_block_per_token if self.checkpointing else 0
        block = tokens * (recomputed + 2 * size * shape.intermediate)
        activations = saved + max(logits + head_gradient, block + head_gradient, self._tower_layer)

        gradients = FLOAT32_BYTES * self._trained_parameters / self.shards
        if job.sharded:
            if self.on_host:
                gradients = 0
            # The root and two blocks are gathered, and their gradients are summed in float32.
            trained_share = self._trained_parameters / shape.parameters
            gathered_share = trained_share if self.holds_frozen_whole else 1
            gathered_blocks = shape.largest_block * (3 * size * gathered_share + 2 * FLOAT32_BYTES * trained_share)
            gradients += size * shape.outside_blocks * gathered_share + gathered_blocks
            end_of_backward = shape.outside_blocks * trained_share * (size + FLOAT32_BYTES)
        else:
            end_of_backward = 3 * head_gradient  # the head's and the embedding's gradients, and their sum

        # Offloaded moments come to the device one tensor at a time.
        optimizer_step = MOMENT_BYTES * min(shape.largest_tensor, self._trained_parameters) if self.offload else 0
        return self.at_rest + gradients + max(activations, end_of_backward, optimizer_step)

    def _usable_kept_tokens(self, kept_tokens: int) -> int:
        if not self.job.keeps_prefill:
            return 0
        return min(kept_tokens, self.groups * self.job.workload.prompt_tokens)

    # Bytes of weights and of the optimiser's state

    @property
    def _trained_parameters(self) -> int:
        return self.job.shape.trainable if self.groups else 0

    @property
    def _all_weights(self) -> float:
        actor = self._model_weights(self.job.shape, self._trained_parameters, FLOAT32_BYTES + MOMENT_BYTES)
        frozen = 0.0
        for shape, has_masters in self.job.frozen:
            frozen += self._model_weights(shape, shape.trainable if has_masters else 0, FLOAT32_BYTES)
        return actor + frozen

    def _model_weights(self, shape: ModelShape, masters: int, bytes_per_master: int) -> float:
        """Return the bytes of one model, of whose parameters `masters` are held in float32."""
        job = self.job
        total: float = (shape.parameters - shape.quantized - masters) * job.dtype_bytes + masters * bytes_per_master
        if job.sharded:
            total /= self.shards
        elif job.dtype_bytes < FLOAT32_BYTES:  # the model also holds a rounded copy of each master
            total += masters * job.dtype_bytes
        return total + shape.quantized * NF4_BYTES  # 4-bit matrices are never sharded

    # Bytes of activations

    @property
    def _kv_per_token(self) -> int:
        shape = self.job.shape
        return 2 * self.job.dtype_bytes * shape.key_width * shape.attention_layers

    @property
    def _per_decoded_row(self) -> int:
        """A row's recurrent state in each layer and in three temporaries, and five copies of its logits."""
        shape = self.job.shape
        return FLOAT32_BYTES * (shape.recurrent_state * (shape.recurrent_layers + 3) + 5 * shape.vocabulary)

    @property
    def _tower_layer(self) -> int:
        """One layer of the vision tower, on the largest image or video."""
        return self.job.workload.media * self.job.dtype_bytes * self.job.shape.tower_layer_width

    @property
    def _saved_per_token(self) -> float:
        """What all layers together keep for the backward pass."""
        job = self.job
        shape = job.shape
        tower = job.dtype_bytes * shape.tower_layer_width * shape.trained_tower_layers if job.workload.media else 0
        if self.checkpointing:  # only each block's input, and a few tensors outside the blocks
            return tower + job.dtype_bytes * shape.hidden * (shape.layers + 4)
        attention = shape.attention_layers * self._attention_block_per_token
        recurrent = shape.recurrent_layers * self._recurrent_block_per_token
        return tower + (attention + recurrent)

    @property
    def _largest_block_per_token(self) -> float:
        if self.job.shape.recurrent_layers:
            return max(self._attention_block_per_token, self._recurrent_block_per_token)
        return self._attention_block_per_token

    @property
    def _attention_block_per_token(self) -> float:
        job = self.job
        shape = job.shape
        size = job.dtype_bytes
        key_width = shape.query_width if job.backend.copies_keys_per_head else shape.key_width
        total = 2 * size * (shape.query_width + self._kv_copies * key_width)  # queries, outputs, keys and values
        if shape.has_qk_norm:
            total += (FLOAT32_BYTES + size) * (shape.query_width + shape.key_width)

        can_be_lean = shape.shares_prefix and not shape.quantized
        if can_be_lean and job.backend.has_lean_blocks(shape.config, shape.family):
            return total + 2 * size * (shape.hidden + shape.intermediate)
        total += self._mlp_per_token
        if shape.recurrent_layers:  # the attention of these hybrid models has an output gate
            total += 2 * size * shape.query_width
        return total

    @property
    def _kv_copies(self) -> float:
        """How often a mean token's keys and values are held. Each attention call of a response copies its prompt's."""
        workload = self.job.workload
        if not self.job.shape.shares_prefix:
            return 1
        calls = workload.rows
        if self.job.backend.bundles_responses:
            calls = min(calls, ceil(workload.rows * workload.response_tokens / BUNDLE_TOKENS))
        return 1 + calls * workload.prompt_tokens / self.group_tokens(workload.rows)

    @property
    def _recurrent_block_per_token(self) -> float:
        job = self.job
        shape = job.shape
        if job.backend.packs_sequences:  # which it does with the fused kernels
            delta_rule = 6 * job.dtype_bytes * shape.recurrent_value_width
        else:  # transformers' chunked fallback, in float32
            delta_rule = 60 * shape.recurrent_value_width + 7000 * shape.recurrent_heads
        return self._mlp_per_token + 2 * job.dtype_bytes * shape.conv_channels + delta_rule

    @property
    def _mlp_per_token(self) -> float:
        """The MLP's four intermediate tensors, and the block's two norms."""
        shape = self.job.shape
        size = self.job.dtype_bytes
        norm = FLOAT32_BYTES + size
        if not shape.lora:  # a norm whose weight trains keeps one more tensor
            norm += size
        return 2 * shape.hidden * norm + 4 * size * shape.intermediate
