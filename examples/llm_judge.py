"""An async reward that asks a model behind an OpenAI-compatible server to grade each response.

python -m orarl.main data.train_files=train.jsonl reward.function=examples/llm_judge.py:judge \
    reward.kwargs.url=http://127.0.0.1:8000/v1 reward.kwargs.model=my-judge

A server error, a timeout or a verdict that is neither YES nor NO is a failure, and is tried again.
"""

import json
import os
from functools import cache

import httpx

INSTRUCTION = "You are given a JSON object. Does its response agree with its reference? Reply YES or NO."


@cache
def client() -> httpx.AsyncClient:
    key = os.environ.get("JUDGE_API_KEY")
    return httpx.AsyncClient(headers={"Authorization": f"Bearer {key}"} if key else {}, timeout=None)


async def judge(response: str, answer: object, prompt: object, url: str, model: str) -> float:
    case = json.dumps({"question": prompt, "reference": answer, "response": response})
    messages = [{"role": "system", "content": INSTRUCTION}, {"role": "user", "content": case}]
    reply = await client().post(
        f"{url}/chat/completions", json={"model": model, "messages": messages, "temperature": 0, "max_tokens": 4}
    )
    verdict = reply.raise_for_status().json()["choices"][0]["message"]["content"]
    return {"YES": 1.0, "NO": 0.0}[verdict.strip().strip(".").upper()]
