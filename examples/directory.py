"""An agent that answers questions about colleagues in two calls, each with a context of its own.

The first call finds out whom a message asks about. The second reads that person's card.
"""

import random
from typing import Any

from openai import AsyncOpenAI

WHO = "Whom does this message ask about? Reply with the name alone.\n\n{message}"
READ = "{card}\n\nAnswer this message from the card. Reply with the value alone.\n\n{message}"


def look_up(name: str) -> str:
    """Return a person's card. It is made up from the name, in place of a real database."""
    rng = random.Random(name)
    room, phone, locker, parking = rng.sample(range(100, 1000), 4)
    return f"{name}: room {room}, phone {phone}, locker {locker}, parking {parking}"


async def agent(record: dict[str, Any], base_url: str, api_key: str) -> float:
    """Play one episode, and return its reward."""
    async with AsyncOpenAI(base_url=base_url, api_key=api_key) as client:

        async def ask(question: str) -> str:
            messages: Any = [{"role": "user", "content": question}]
            completion = await client.chat.completions.create(model="policy", messages=messages, max_tokens=8)
            return (completion.choices[0].message.content or "").strip()

        name = await ask(WHO.format(message=record["prompt"]))
        value = await ask(READ.format(card=look_up(name), message=record["prompt"]))
    return float(value == record["value"])
