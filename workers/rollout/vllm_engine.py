"""`rollout=vllm`: one in-process engine per rank, whose weights come from the actor and never from disk."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from orarl import versions
from orarl.errors import InputError
from orarl.types import Media
from orarl.workers.distributed.collectives import join_on_loopback
from orarl.workers.rollout.interface import Completion, Engine, EngineSetup, Request, Sampling
from orarl.workers.rollout.vllm_media import media_inputs
from orarl.workers.rollout.vllm_weights import sender_for

STEPS_BETWEEN_LOOKS = 8  # how long a turn that is ready may have to wait, before it joins those that are running


def _has_layer(model_config: Any, layer_type: str) -> bool:
    return layer_type in (getattr(model_config.get_text_config(), "layer_types", None) or ())


def _is_hybrid(model_config: Any) -> bool:
    return _has_layer(model_config, "linear_attention")


def token_budget(max_tokens: int, cuda: bool, media: bool) -> dict[str, int]:
    """The option for the tokens of one engine step, which also bounds the features of one clip.

    On CUDA vLLM's default, 8,192 or 16,384, is only ever raised: Qwen3.5's cache block alone is over 512 tokens.
    """
    if not cuda:
        return {"max_num_batched_tokens": max(512, max_tokens)}
    return {"max_num_batched_tokens": max(16384, max_tokens)} if media and max_tokens > 8192 else {}


def _seed(numbers: Sequence[int]) -> int:
    return int(np.random.SeedSequence(numbers).generate_state(1)[0])


class VllmEngine(Engine):
    """vLLM in this process. A request joins those that are running, and none waits for another to end."""

    is_actor = False

    @staticmethod
    def check(model_config: Any, dtype: str) -> None:
        """It also sets what vLLM reads on import."""
        cuda = torch.cuda.is_available()
        if not cuda and _is_hybrid(model_config) and dtype != "bfloat16":
            raise InputError("rollout=vllm: on CPU its linear attention needs model.dtype=bfloat16. Set that.")
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        defaults = {
            "VLLM_LOGGING_LEVEL": "ERROR",
            "VLLM_LOGGING_STREAM": "ext://sys.stderr",
            "VLLM_NO_USAGE_STATS": "1",
        }
        if not cuda:
            defaults |= {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
        for name, value in defaults.items():
            os.environ.setdefault(name, value)
        from vllm import ModelRegistry
        from vllm.platforms import current_platform

        if not cuda and not current_platform.is_cpu():
            raise InputError("rollout=vllm: this vLLM build needs CUDA, and there is none. Use rollout=transformers.")
        # vLLM runs a model that it does not know through transformers, with its own dense attention in every layer.
        is_known = set(model_config.architectures or ()) & set(ModelRegistry.get_supported_archs())
        if _has_layer(model_config, "indexed_attention") and not is_known:
            raise InputError(
                f"rollout=vllm: this vLLM lacks the sparse attention of {model_config.model_type}. "
                "Use rollout=transformers."
            )

    def __init__(self, setup: EngineSetup) -> None:
        from vllm import LLM

        super().__init__(setup)
        weights, settings, max_tokens = setup.weights, setup.settings, setup.max_tokens
        self.submitted, self.version = 0, -1  # of the weights that it has
        self.waiting: list[tuple[int, Request]] = []
        self.running: dict[str, int | None] = {}  # by vLLM's name its ticket, or None if it is a peer's
        self.features: dict[Media, Tensor] = {}
        self.cuda = weights.policy.device.type == "cuda"
        self.tensor_parallel = settings.tensor_parallel
        self.sender = sender_for(weights, setup.files.family, self.tensor_parallel)

        options: dict[str, Any] = {
            "model": setup.files.folder,
            **self.sender.engine_options(),
            "dtype": str(weights.dtype).removeprefix("torch."),
            "trust_remote_code": setup.trust_remote_code,
            "generation_config": "vllm",  # not the model's own sampling defaults
            "logprobs_mode": "processed_logprobs",
            "max_model_len": max_tokens,
            "seed": setup.seed,
            "tensor_parallel_size": self.tensor_parallel,
            "distributed_executor_backend": "external_launcher" if weights.sharded else "uni",
            "enable_prefix_caching": True,
        }
        if hybrid := _is_hybrid(weights.policy.model.config):
            options["mamba_ssm_cache_dtype"] = "float32"  # as the actor keeps it
        if self.cuda:
            options |= {"enable_sleep_mode": True, "gpu_memory_utilization": setup.budgets.vllm_share}
            options["max_num_seqs"] = settings.max_batch_rows
        else:
            options |= {"enforce_eager": True, "max_num_seqs": 32}
            options["enable_chunked_prefill"] = False  # on CPU, a seeded request crashes if its prompt is chunked
            if hybrid:
                options["enable_prefix_caching"] = False  # of a recurrent state, it needs chunked prefill
        if weights.policy.vision is not None:  # it gets the actor's features, and so never runs a tower of its own
            options |= {"enable_mm_embeds": True, "skip_mm_profiling": True, "mm_processor_cache_gb": 0}
        options |= token_budget(max_tokens, self.cuda, media=weights.policy.vision is not None)
        if not dist.is_initialized():  # vLLM would make a group of one itself, with a port on every address
            join_on_loopback(dist.HashStore(), rank=0, world_size=1)
        environment = dict(os.environ)
        with self._compiling():
            self.llm = LLM(**(options | settings.engine_kwargs))
        if "LD_PRELOAD" not in environment:  # vLLM sets it for children of its own, and would reach ours
            os.environ.pop("LD_PRELOAD", None)
        if not self.cuda and self.tensor_parallel > 1:
            _unlink_shared_memory()
        # vLLM's older runner launches a kernel per seeded request and token. There, one seed serves a whole batch.
        self.seeds_rows = not self.cuda or versions.vllm_seeds_rows_in_one_kernel(self.llm.llm_engine.vllm_config)
        self.asleep: list[str] = []
        self._sleep()

    def _take_weights(self) -> None:
        """Also forget everything that was computed with the old ones."""
        self._wake("weights")
        self.version = self.weights.version
        self.sender.send(self.llm)
        self.llm.reset_prefix_cache()
        self.llm.llm_engine.reset_encoder_cache()  # the reload empties it without telling the scheduler

    @contextmanager
    def awake(self, sampling: Sampling, requests: Sequence[Request] = (), for_update: bool = False) -> Iterator[None]:
        self.sampling = sampling
        if self.version != self.weights.version:
            self._take_weights()
        if (vision := self.weights.policy.vision) is not None:
            wanted = list(dict.fromkeys(media for request in requests for media in request.prompt.media))
            with torch.no_grad():
                features = self.weights.policy(lambda: vision.features(wanted))
            own = {media: tensor.cpu() for media, tensor in zip(wanted, features, strict=True)}
            shares, _ = self._shares((own, any(request.prompt.is_multi_turn for request in requests)))
            self.features = {media: tensor for share, _ in shares for media, tensor in share.items()}
            if not any(acts for _, acts in shares):  # else the tower stays gathered, for the images that tools return
                self.weights.release()
        self._wake("weights")
        self._wake("kv_cache")
        with self._compiling():
            yield
        self.features = {}
        self.weights.release()
        self._sleep()

    def _compiling(self) -> Any:
        """On CPU, vLLM would compile parts of its sampler, which takes a C++ compiler and longer than it saves."""
        return torch.compiler.set_stance("default" if self.cuda else "force_eager")

    def _sleep(self) -> None:
        if self.cuda:
            torch.cuda.empty_cache()
            free = torch.cuda.mem_get_info()[0]
            self.llm.sleep(level=1)  # keeps the weights on the host: a refill or validation may need them unchanged
            self.unmapped = torch.cuda.mem_get_info()[0] - free
            self.asleep = ["weights", "kv_cache"]

    def _wake(self, part: str) -> None:
        if part in self.asleep:
            torch.cuda.empty_cache()
            self.llm.wake_up(tags=[part])
            self.asleep.remove(part)

    def close(self) -> None:
        """Free the engine and its process groups, so that the next job of a multirun can start its own."""
        from vllm.distributed.parallel_state import cleanup_dist_env_and_memory

        self.llm.llm_engine.engine_core.shutdown()
        del self.llm
        self.sender.close()
        cleanup_dist_env_and_memory()

    @property
    def patience(self) -> float | None:
        return 0 if self.running or self.waiting else None

    def submit(self, ticket: int, request: Request) -> None:
        self.waiting.append((ticket, request))

    def collect(self, expecting: bool) -> list[tuple[int, Completion]] | None:
        shares, place = self._shares((self.waiting, expecting))
        self.waiting, expecting = [], any(more for _, more in shares)
        self._add([(ticket if n == place else None, r) for n, (new, _) in enumerate(shares) for ticket, r in new])
        if not self.running:
            return [] if expecting else None
        results: list[Any] = []
        steps = 0
        while not results and not (expecting and steps == STEPS_BETWEEN_LOOKS):
            results, steps = self.llm.llm_engine.step(), steps + 1
        tickets = [self.running.pop(result.request_id) for result in results]
        ended = zip(tickets, (result.outputs[0] for result in results), strict=True)
        return [(ticket, _completion(output)) for ticket, output in ended if ticket is not None]

    def _shares(self, own: Any) -> tuple[list[Any], int]:
        """What each rank of this engine brings, and this rank's place among them. All must submit the same requests."""
        if self.tensor_parallel == 1:
            return [own], 0
        from vllm.distributed.parallel_state import get_tp_group

        peers, shares = get_tp_group(), [None] * self.tensor_parallel
        dist.all_gather_object(shares, own, group=peers.cpu_group)
        return shares, peers.rank_in_group

    def _add(self, requests: Sequence[tuple[int | None, Request]]) -> None:
        if requests and not self.seeds_rows:
            torch.manual_seed(_seed([number for _, request in requests for number in request.seed]))
        vision = self.weights.policy.vision
        for ticket, request in requests:
            inputs = {"type": "token", "prompt_token_ids": (whole := request.whole).ids.tolist()}
            if vision is not None and whole.media:
                new = [media for media in request.media if media not in self.features]
                with torch.no_grad():
                    self.features |= {media: own.cpu() for media, own in zip(new, vision.features(new), strict=True)}
                inputs |= media_inputs(vision, whole, self.features)
            self.submitted += 1
            self.running[str(self.submitted)] = ticket
            # Straight to the engine: `LLM.generate` would run the processor, and expand the media tokens again.
            self.llm.llm_engine.add_request(
                str(self.submitted), inputs, self._parameters(request), **self.sender.request_options
            )

    def _parameters(self, request: Request) -> Any:
        from vllm import SamplingParams
        from vllm.sampling_params import RequestOutputKind

        sampling, distribution = self.sampling, self.sampling.distribution
        return SamplingParams(
            max_tokens=request.limit or sampling.max_new_tokens,
            temperature=0.0 if sampling.greedy else distribution.temperature,
            top_p=distribution.top_p,
            top_k=distribution.top_k,
            seed=_seed(request.seed) if self.seeds_rows else None,
            logprobs=0,
            logit_bias=dict.fromkeys(distribution.banned, -1e9) or None,
            stop_token_ids=list(sampling.eos_ids),
            stop=list(sampling.stop),
            detokenize=bool(sampling.stop),
            skip_special_tokens=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )


def _completion(output: Any) -> Completion:
    log_probs = [step[token].logprob for token, step in zip(output.token_ids, output.logprobs, strict=True)]
    return Completion(list(output.token_ids), log_probs, truncated=output.finish_reason == "length")


def _unlink_shared_memory() -> None:
    """CPU peers talk through shared memory of a fixed name, which would outlive them and fail the next job's start.

    By now every peer has mapped it, so it no longer needs the name.
    """
    from vllm.distributed.parallel_state import get_tp_group

    communicator = get_tp_group().device_communicator
    if name := getattr(communicator.dist_module, "group_name", None):
        Path("/dev/shm", f"{name.lstrip('/')}_{communicator.rank}").unlink(missing_ok=True)
