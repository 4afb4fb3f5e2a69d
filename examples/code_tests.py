"""Reward code by the share of its unit tests that pass, in a sandbox that you run. Nothing is executed here.

orarl train data.train_files=code.jsonl algorithm=grpo reward.function=examples/code_tests.py:passes \\
  reward.kwargs.sandbox=http://localhost:8080/run

Each record has a list of `tests`, such as ["assert add(1, 2) == 3"]. The sandbox gets {"code": ...} as JSON, runs that
with limits of its own, and answers {"exit_code": ..., "stdout": ...}. Adapt `_passes` to yours.
"""

import asyncio
import re
import secrets

import httpx


async def passes(response: str, tests: list[str], sandbox: str) -> dict[str, float]:
    blocks = re.findall(r"```(?:python)?\n(.*?)```", response, re.S)
    async with httpx.AsyncClient(timeout=None) as client:  # reward.timeout_s is the limit
        passed = await asyncio.gather(
            *(_passes(client, sandbox, f"{(blocks or [response])[-1]}\n{test}") for test in tests)
        )
    return {"overall": sum(passed) / len(tests), "accuracy": float(all(passed))}


async def _passes(client: httpx.AsyncClient, sandbox: str, code: str) -> bool:
    """The last line must be reached, or exit(0) would pass every test."""
    mark = secrets.token_hex(8)
    answer = (await client.post(sandbox, json={"code": f"{code}\nprint({mark!r})"})).raise_for_status().json()
    return answer["exit_code"] == 0 and mark in answer["stdout"]
