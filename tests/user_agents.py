"""Agents as users write them, on the real `openai` client. Those that probe the API write what they saw to a file."""

import asyncio
import json
import os
import time
from pathlib import Path

import openai
from openai import AsyncOpenAI, OpenAI
from openai.lib.streaming.chat import ChatCompletionStreamState

ECHO = {
    "type": "function",
    "function": {"name": "echo", "parameters": {"type": "object", "properties": {"times": {"type": "integer"}}}},
}


def user(content):
    return {"role": "user", "content": content}


def share_of_h(text):
    """A reward that varies between a tiny model's samples."""
    return text.count("h") / (len(text) + 1)


async def two_contexts(record, base_url, api_key):
    """Plan, go on in that conversation, and then sum up in a fresh one."""
    async with AsyncOpenAI(base_url=base_url, api_key=api_key) as client:

        async def ask(messages):
            completion = await client.chat.completions.create(model="gpt", messages=messages, max_tokens=12)
            return completion.choices[0].message.content

        messages = [user(record["prompt"])]
        plan = await ask(messages)
        work = await ask([*messages, {"role": "assistant", "content": plan}, user("Go on.")])
        summary = await ask([user(f"Sum up {len(work)} letters.")])
    return share_of_h(plan + work + summary)


def final_text(record, base_url, api_key):
    """A plain function, which leaves its answer to the run's reward."""
    client = OpenAI(base_url=base_url, api_key=api_key)
    completion = client.chat.completions.create(model="gpt", messages=[user(record["prompt"])], max_tokens=6)
    return f"I say {completion.choices[0].message.content}"


def looks(record, base_url, api_key):
    """Show two images in one conversation, and then the first again in another."""
    client = OpenAI(base_url=base_url, api_key=api_key)
    first, second = (user([{"type": "image_url", "image_url": {"url": url}}]) for url in record["urls"])

    def ask(messages):
        return client.chat.completions.create(model="gpt", messages=messages, max_tokens=4).choices[0].message.content

    seen = ask([first])
    seen += ask([first, {"role": "assistant", "content": seen}, second])
    seen += ask([{"role": "system", "content": "Look again."}, first])
    return sum(map(ord, seen)) % 7


def unruly(record, base_url, api_key):
    """Fail in the way that the record names."""
    how = record["how"]
    if how == "no call":
        return 1.0
    text = final_text(record, base_url, api_key)
    if how == "hang":
        time.sleep(600)
    if how == "raise":
        raise KeyError("no plan")
    if how == "exit":
        os._exit(1)
    if how == "return a dict":
        return {"text": text}
    return 1.0


def gathers(record, base_url, api_key):
    """Wait until `count` episodes are all waiting, which they can only do at the same time."""
    folder = Path(record["folder"])
    (folder / api_key).touch()
    while len(list(folder.iterdir())) < record["count"]:
        time.sleep(0.05)
    final_text(record, base_url, api_key)
    return 1.0


async def at_once(record, base_url, api_key):
    """Make three calls at the same time."""
    async with AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        calls = [
            client.chat.completions.create(model="gpt", messages=[user(f"Part {part}.")], max_tokens=3)
            for part in range(3)
        ]
        return float(len(await asyncio.gather(*calls)))


def sends(record, base_url, api_key):
    """Send each of the record's requests, and write the responses to its file. `api_key` in one replaces the key."""
    results = []
    for request in json.loads(record["requests"]):
        client = OpenAI(base_url=base_url, api_key=request.pop("api_key", api_key), max_retries=0)
        try:
            results.append(_send(client, {"model": "gpt", "messages": [user("Go.")]} | request))
        except openai.APIStatusError as error:
            results.append({"status": error.status_code, "param": error.param, "message": error.body["message"]})
    Path(record["file"]).write_text(json.dumps(results))
    return 0.0


def _send(client, request):
    if not request.pop("stream", False):
        return client.chat.completions.create(**request).model_dump(exclude_none=True)
    state = ChatCompletionStreamState()
    for chunk in client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True}):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot.model_dump(exclude_none=True)


def reuses_key(record, base_url, api_key):
    """Try the key of the episode before, if there was one. The reward is the status that this got."""
    final_text(record, base_url, api_key)
    file = Path(record["file"])
    earlier_key = file.read_text() if file.exists() else api_key
    file.write_text(api_key)
    try:
        final_text(record, base_url, earlier_key)
    except openai.AuthenticationError as error:
        return error.status_code
    return 200


def no_arguments():
    """This cannot be an agent."""
