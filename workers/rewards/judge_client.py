"""Ask a model behind an OpenAI-compatible server, within that server's rate limits."""

import asyncio
import math
import os
import time
from collections import Counter
from typing import Any

import httpx

from orarl.errors import brief
from orarl.workers.rewards.settings import JudgeConfig

KEY_VARIABLE = "JUDGE_API_KEY"  # never OPENAI_API_KEY, which would then go to whatever server a run names
FIRST_PAUSE_S = 1.0  # after a 429 that does not say how long to wait. It doubles each time
MAX_PAUSE_S = 60.0
MAX_RATE_LIMITED_S = 600.0  # of one call


class JudgeError(Exception):
    """A call gave no verdict."""


class JudgeClient:
    """Makes calls from one event loop. A 429 pauses all of them, and that time does not count against `timeout_s`."""

    def __init__(self, settings: JudgeConfig, timeout_s: float) -> None:
        self.settings = settings
        self.timeout_s = timeout_s
        self.usage: Counter[str] = Counter()
        self.paused_until = 0.0
        key = os.environ.get(KEY_VARIABLE)
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.AsyncClient(base_url=settings.url or "", headers=headers, timeout=None)

    async def ask(self, instruction: str, case: str) -> str:
        """Return the text of the judge's response, or raise `JudgeError`."""
        messages = [{"role": "system", "content": instruction}, {"role": "user", "content": case}]
        response = await self._post(self.settings.arguments | {"model": self.settings.model, "messages": messages})
        if not response.is_success:
            raise JudgeError(f"got the status {response.status_code}: {brief(response.text, 200)}")
        try:
            body = response.json()
            for name in ("prompt_tokens", "completion_tokens"):
                self.usage[name] += int((body.get("usage") or {}).get(name) or 0)
            return str(body["choices"][0]["message"]["content"])
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise JudgeError(f"got {brief(response.text, 200)}, which is no chat completion") from error

    async def _post(self, body: dict[str, Any]) -> httpx.Response:
        deadline = time.monotonic() + MAX_RATE_LIMITED_S
        pause_s = FIRST_PAUSE_S
        while True:
            while (wait_s := self.paused_until - time.monotonic()) > 0:
                await asyncio.sleep(wait_s)
            response = await self._post_once(body)
            if response.status_code != httpx.codes.TOO_MANY_REQUESTS:
                return response
            self.usage["rate_limited"] += 1
            resumes_at = time.monotonic() + (_retry_after(response) or pause_s)
            if resumes_at > deadline:
                return response
            self.paused_until = max(self.paused_until, resumes_at)
            pause_s = min(2 * pause_s, MAX_PAUSE_S)

    async def _post_once(self, body: dict[str, Any]) -> httpx.Response:
        self.usage["calls"] += 1
        try:
            return await asyncio.wait_for(self.http.post("chat/completions", json=body), self.timeout_s)
        except asyncio.TimeoutError as error:
            raise JudgeError(f"took longer than reward.timeout_s={self.timeout_s:g}") from error
        except httpx.HTTPError as error:
            raise JudgeError(f"could not reach its server: {error!r}") from error


def _retry_after(response: httpx.Response) -> float | None:
    try:
        seconds = float(response.headers.get("retry-after", ""))
    except ValueError:
        return None
    return seconds if 0 < seconds < math.inf else None
