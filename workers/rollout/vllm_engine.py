"""`rollout=vllm`: one in-process engine per rank, whose weights come from the actor and never from disk."""

import importlib.util
import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from orarl import versions
from orarl.errors import InputError
from orarl.types import Media
from orarl.workers.collectives import join_on_loopback
from orarl.workers.model.vision import Vision
from orarl.workers.rollout.interface import Completion, Engine, EngineSetup, Request, Sampling
from orarl.workers.rollout.vllm_media import media_inputs
from orarl.workers.rollout.vllm_weights import choose_sender

T = TypeVar("T")
MAX_STEPS_PER_POLL = 8  # While tool calls are pending, a new turn waits at most this many engine steps to join.
CPU_MAX_SEQUENCES = 32
CPU_MIN_BATCHED_TOKENS = 512
CUDA_DEFAULT_BATCHED_TOKENS = (8192, 16384)  # vLLM picks one of these by the GPU.
BANNED_LOGIT_BIAS = -1e9


class VllmEngine(Engine):
    """Runs vLLM in this process, with continuous batching. On a GPU it sleeps while the actor trains.

    With tensor parallelism, every rank of an engine must add the same requests in the same order. So the ranks exchange
    their requests, and each returns only the turns that it submitted.
    """

    is_actor = False

    @staticmethod
    def check(model_config: Any, dtype: str) -> None:
        """Refuse a model that vLLM cannot run here. This is vLLM's first import, so its variables are set here too."""
        cuda = torch.cuda.is_available()
        if not cuda and _has_layer(model_config, "linear_attention") and dtype != "bfloat16":
            raise InputError("rollout=vllm: on CPU its linear attention needs model.dtype=bfloat16. Set that.")
        _set_environment_variables(cuda)
        try:
            from vllm.platforms import current_platform

            if cuda and current_platform.is_cpu():
                raise InputError("rollout=vllm: this vLLM build has no CUDA. Use rollout=transformers.")
            if cuda:
                _load_cuda_runtime()
        except (ImportError, OSError) as error:
            raise InputError(f"rollout=vllm: vLLM cannot be imported ({error}). Install it again.") from error
        if not cuda and not current_platform.is_cpu():
            raise InputError("rollout=vllm: this vLLM build needs CUDA, and there is none. Use rollout=transformers.")
        # vLLM runs a model that it does not know through transformers, with dense attention in every layer.
        if _has_layer(model_config, "indexed_attention") and not VllmEngine.knows(model_config):
            raise InputError(
                f"rollout=vllm: this vLLM lacks the sparse attention of {model_config.model_type}. "
                "Use rollout=transformers."
            )

    @staticmethod
    def knows(model_config: Any) -> bool:
        """Tell whether vLLM has its own code for this architecture."""
        from vllm import ModelRegistry

        return bool(set(model_config.architectures or ()) & set(ModelRegistry.get_supported_archs()))

    def __init__(self, setup: EngineSetup) -> None:
        super().__init__(setup)
        self.cuda = self.weights.policy.device.type == "cuda"
        self.tensor_parallel = setup.settings.tensor_parallel
        self.sender = choose_sender(self.weights, setup.files.family, self.tensor_parallel)
        self.weights_version = -1  # of the weights that vLLM was last sent
        self.waiting: list[tuple[int, Request]] = []
        self.running: dict[str, int | None] = {}  # from vLLM's id to ours, or to None for a request of another rank
        self.requests_added = 0
        self.features: dict[Media, Tensor] = {}
        self.sleeping_tags: list[str] = []

        allocated_before = torch.cuda.memory_allocated()
        self.llm = self._start_llm()
        self.allocated_bytes = torch.cuda.memory_allocated() - allocated_before  # Some releases hide their KV cache.
        # vLLM's older runner launches a kernel per seeded request and token. There, one seed serves a whole batch.
        vllm_config = self.llm.llm_engine.vllm_config
        self.seeds_each_request = not self.cuda or versions.vllm_seeds_rows_in_one_kernel(vllm_config)
        self._sleep()

    def __str__(self) -> str:
        return "vLLM"

    @contextmanager
    def awake(self, sampling: Sampling, requests: Sequence[Request] = (), for_update: bool = False) -> Iterator[None]:
        check_request_lengths(requests, sampling, self.setup)
        self.sampling = sampling
        if self.weights_version != self.weights.version:
            self._sync_weights()
        if self.weights.policy.vision is not None:
            self._encode_prompt_media(self.weights.policy.vision, requests)
        self._wake("weights")
        self._wake("kv_cache")
        with self._compiler_stance():
            yield
        self.features = {}
        self.weights.release()
        self._sleep()

    @property
    def poll_timeout_s(self) -> float | None:
        return 0 if self.running or self.waiting else None

    def submit(self, request_id: int, request: Request) -> None:
        self.waiting.append((request_id, request))

    def collect(self, expect_more: bool) -> list[tuple[int, Completion]] | None:
        gathered, this_rank = self._all_gather((self.waiting, expect_more))
        self.waiting = []
        any_rank_expects_more = any(rank_expects_more for _, rank_expects_more in gathered)
        new_requests: list[tuple[int | None, Request]] = []
        for rank, (waiting, _) in enumerate(gathered):
            for request_id, request in waiting:
                new_requests.append((request_id if rank == this_rank else None, request))
        self._add_requests(new_requests)
        if not self.running:
            return [] if any_rank_expects_more else None

        ended = []
        for output in self._step_until_output(MAX_STEPS_PER_POLL if any_rank_expects_more else None):
            ended_id = self.running.pop(output.request_id)
            if ended_id is not None:
                ended.append((ended_id, _to_completion(output.outputs[0])))
        return ended

    def close(self) -> None:
        """Free the engine and its process groups, so that the next job of a multirun can start another."""
        from vllm.distributed.parallel_state import cleanup_dist_env_and_memory

        # A sleeping engine's memory would be freed twice, which fails the process's next allocation.
        with suppress(RuntimeError):  # A job that ran out of memory may have no room for this.
            self._wake("weights")
            self._wake("kv_cache")
        self.llm.llm_engine.engine_core.shutdown()
        del self.llm
        self.sender.close()
        cleanup_dist_env_and_memory()

    def _start_llm(self) -> Any:
        from vllm import LLM

        options = self._llm_options() | self.setup.settings.engine_kwargs
        if not dist.is_initialized():  # vLLM would make a group of one itself, with a port on every address.
            join_on_loopback(dist.HashStore(), rank=0, world_size=1)
        had_preload = "LD_PRELOAD" in os.environ
        with self._compiler_stance():
            llm = LLM(**options)
        if not had_preload:  # vLLM sets it for its child processes, and ours would inherit it.
            os.environ.pop("LD_PRELOAD", None)
        if not self.cuda and self.tensor_parallel > 1:
            _unlink_shared_memory()
        return llm

    def _llm_options(self) -> dict[str, Any]:
        setup = self.setup
        policy = self.weights.policy
        options: dict[str, Any] = {
            "model": setup.files.folder,
            **self.sender.engine_options(),
            "dtype": str(self.weights.dtype).removeprefix("torch."),
            "trust_remote_code": setup.trust_remote_code,
            "generation_config": "vllm",  # This ignores the model's sampling defaults.
            "logprobs_mode": "processed_logprobs",
            "max_model_len": setup.max_tokens,
            "seed": setup.seed,
            "tensor_parallel_size": self.tensor_parallel,
            "distributed_executor_backend": "external_launcher" if self.weights.sharded else "uni",
            "enable_prefix_caching": True,
        }
        is_hybrid = _has_layer(policy.model.config, "linear_attention")
        if is_hybrid:
            options["mamba_ssm_cache_dtype"] = "float32"  # The actor keeps its recurrent state in float32 too.
        if self.cuda:
            options["enable_sleep_mode"] = True
            options["gpu_memory_utilization"] = setup.memory.vllm_share
            options["max_num_seqs"] = min(setup.settings.max_batch_rows, setup.memory.vllm_rows)
            options["disable_custom_all_reduce"] = True  # It must see all the cards, and Ray shows a rank one.
            if is_hybrid:
                options["gdn_prefill_backend"] = "triton"  # The default needs a system CUDA toolkit.
        else:
            options["enforce_eager"] = True
            options["max_num_seqs"] = CPU_MAX_SEQUENCES
            options["enable_chunked_prefill"] = False  # On CPU, a seeded request crashes if its prompt is chunked.
            if is_hybrid:
                options["enable_prefix_caching"] = False  # Caching a recurrent state needs chunked prefill.
        has_vision = policy.vision is not None
        if has_vision:  # vLLM gets the actor's features, and so never runs a vision tower.
            options["enable_mm_embeds"] = True
            options["skip_mm_profiling"] = True
            options["mm_processor_cache_gb"] = 0
        return options | token_budget(setup.max_tokens, self.cuda, media=has_vision)

    def _sync_weights(self) -> None:
        """Send the actor's weights, and drop everything that vLLM has cached of the old ones."""
        self._wake("weights")
        self.weights_version = self.weights.version
        self.sender.send(self.llm)
        self.llm.reset_prefix_cache()
        self.llm.llm_engine.reset_encoder_cache()  # The reload empties it without telling the scheduler.

    def _encode_prompt_media(self, vision: Vision, requests: Sequence[Request]) -> None:
        """Run the actor's vision tower on the prompts' media, and share the features among the engine's ranks."""
        media = list(dict.fromkeys(item for request in requests for item in request.prompt.media))
        with torch.no_grad():
            features = self.weights.policy(lambda: vision.features(media))
        on_cpu = {item: tensor.cpu() for item, tensor in zip(media, features, strict=True)}
        is_multi_turn = any(request.prompt.is_multi_turn for request in requests)

        gathered, _ = self._all_gather((on_cpu, is_multi_turn))
        self.features = {}
        for rank_features, _ in gathered:
            self.features.update(rank_features)
        # A tool may return images, so with episodes the tower's weights stay gathered.
        if not any(rank_is_multi_turn for _, rank_is_multi_turn in gathered):
            self.weights.release()

    def _encode_new_media(self, vision: Vision, request: Request) -> None:
        new_media = [item for item in request.context.media if item not in self.features]
        with torch.no_grad():
            for item, tensor in zip(new_media, vision.features(new_media), strict=True):
                self.features[item] = tensor.cpu()

    def _add_requests(self, requests: Sequence[tuple[int | None, Request]]) -> None:
        if requests and not self.seeds_each_request:
            torch.manual_seed(_combine_seed([part for _, request in requests for part in request.seed]))
        vision = self.weights.policy.vision
        for request_id, request in requests:
            context = request.context
            inputs = {"type": "token", "prompt_token_ids": context.ids.tolist()}
            if vision is not None and context.media:
                self._encode_new_media(vision, request)
                inputs |= media_inputs(vision, context, self.features)
            self.requests_added += 1
            vllm_id = str(self.requests_added)
            self.running[vllm_id] = request_id
            # This bypasses `LLM.generate`, which would run the processor and expand the media tokens again.
            params = self._sampling_params(request)
            self.llm.llm_engine.add_request(vllm_id, inputs, params, **self.sender.request_options)

    def _step_until_output(self, max_steps: int | None) -> list[Any]:
        """Step the engine until some request ends, or for `max_steps`. Return the outputs of those that ended."""
        steps = 0
        while max_steps is None or steps < max_steps:
            outputs = self.llm.llm_engine.step()
            if outputs:
                return outputs
            steps += 1
        return []

    def _sampling_params(self, request: Request) -> Any:
        from vllm import SamplingParams
        from vllm.sampling_params import RequestOutputKind

        sampling = self.sampling
        distribution = sampling.distribution
        return SamplingParams(
            max_tokens=request.token_limit(sampling),
            temperature=0.0 if sampling.greedy else distribution.temperature,
            top_p=distribution.top_p,
            top_k=distribution.top_k,
            seed=_combine_seed(request.seed) if self.seeds_each_request else None,
            logprobs=0,
            logit_bias=dict.fromkeys(distribution.banned, BANNED_LOGIT_BIAS) or None,
            stop_token_ids=list(sampling.eos_ids),
            stop=[*sampling.stop, *request.stop],
            detokenize=bool(sampling.stop or request.stop),
            skip_special_tokens=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )

    def _all_gather(self, value: T) -> tuple[list[T], int]:
        """Return the value of each rank of this engine, and this rank's index among them."""
        if self.tensor_parallel == 1:
            return [value], 0
        from vllm.distributed.parallel_state import get_tp_group

        group = get_tp_group()
        gathered: list[Any] = [None] * self.tensor_parallel
        dist.all_gather_object(gathered, value, group=group.cpu_group)
        return gathered, group.rank_in_group

    def _compiler_stance(self) -> AbstractContextManager[Any]:
        """Keep vLLM from compiling parts of its sampler on CPU, which needs a C++ compiler and does not pay."""
        return torch.compiler.set_stance("default" if self.cuda else "force_eager")

    def _sleep(self) -> None:
        if not self.cuda:
            return
        torch.cuda.empty_cache()
        free_before, _ = torch.cuda.mem_get_info()
        # Level 1 copies the weights to the host and back. Level 2 drops them, and they are sent again.
        self.llm.sleep(level=2 if self.sender.sends_all else 1)
        if self.sender.sends_all:
            self.weights_version = -1
        free_after, _ = torch.cuda.mem_get_info()
        self.released_bytes = min(free_after - free_before, self.allocated_bytes)
        self.sleeping_tags = ["weights", "kv_cache"]

    def _wake(self, tag: str) -> None:
        if tag in self.sleeping_tags:
            torch.cuda.empty_cache()
            self.llm.wake_up(tags=[tag])
            self.sleeping_tags.remove(tag)


def check_request_lengths(requests: Sequence[Request], sampling: Sampling, setup: EngineSetup) -> None:
    """Refuse a request that is longer than the engine was started for, as vLLM would cut its response short."""
    max_model_len = setup.max_tokens
    if max_model_len >= setup.files.context or "max_model_len" in setup.settings.engine_kwargs:
        return  # The limit is the model's or the user's, and not one that we chose from the records.
    for request in requests:
        max_new_tokens = request.token_limit(sampling)
        if request.prompt.length + max_new_tokens > max_model_len:
            raise InputError(
                f"rollout=vllm: a prompt and its response may take {request.prompt.length} + {max_new_tokens} "
                f"tokens, and the engine was started for {max_model_len}. Put a record that long among the "
                "training records."
            )


def token_budget(max_tokens: int, cuda: bool, media: bool) -> dict[str, int]:
    """Return the option for the tokens of one engine step, or nothing where vLLM's default will do.

    One step must hold a whole prompt on CPU, and all of a clip's features on CUDA. There the default is only ever
    raised, since Qwen3.5's cache block alone is over 512 tokens.
    """
    if not cuda:
        return {"max_num_batched_tokens": max(CPU_MIN_BATCHED_TOKENS, max_tokens)}
    if media and max_tokens > min(CUDA_DEFAULT_BATCHED_TOKENS):
        return {"max_num_batched_tokens": max(*CUDA_DEFAULT_BATCHED_TOKENS, max_tokens)}
    return {}


def _set_environment_variables(cuda: bool) -> None:
    """Set what vLLM reads on import. The engine must run in this process; for the rest, the user's values win."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    if not cuda:
        os.environ.setdefault("VLLM_CPU_KVCACHE_SPACE", "1")
        os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")


def _load_cuda_runtime() -> None:
    """Import the modules that take the first mapped file named like CUDA's runtime, before tilelang maps its stub."""
    importlib.import_module("vllm.device_allocator.cumem")
    if importlib.util.find_spec("flashinfer"):
        importlib.import_module("flashinfer.comm")


def _has_layer(model_config: Any, layer_type: str) -> bool:
    layer_types = getattr(model_config.get_text_config(), "layer_types", None) or ()
    return layer_type in layer_types


def _combine_seed(parts: Sequence[int]) -> int:
    return int(np.random.SeedSequence(parts).generate_state(1)[0])


def _to_completion(output: Any) -> Completion:
    log_probs = [by_token[token].logprob for token, by_token in zip(output.token_ids, output.logprobs, strict=True)]
    return Completion(list(output.token_ids), log_probs, truncated=output.finish_reason == "length")


def _unlink_shared_memory() -> None:
    """Remove the name of the shared memory through which CPU ranks talk. By now each of them has mapped it.

    The name is fixed, so the memory would otherwise outlive them and fail the next job's start.
    """
    from vllm.distributed.parallel_state import get_tp_group

    communicator = get_tp_group().device_communicator
    name = getattr(communicator.dist_module, "group_name", None)
    if name:
        Path("/dev/shm", f"{name.lstrip('/')}_{communicator.rank}").unlink(missing_ok=True)
