"""Write tool calls, play scripted episodes, and serve a small OpenEnv game."""

import json
import threading
from contextlib import closing, contextmanager

from orarl.models.tool_calls import write_call
from orarl.types import Call
from tests.helpers import tiny

EPISODE_TOKENS = 2000


def call(name, **arguments):
    """Return the text with which a model calls a tool."""
    return write_call(Call(name, arguments))


def play_scripts(episodes, tokenizer, prompts, scripts, max_tokens=EPISODE_TOKENS):
    """Play one script on each prompt, and close `episodes`. A script is a list of turns, each as text or ids."""

    def encode(turn):
        ids = tokenizer.encode(turn) if isinstance(turn, str) else turn
        return [*ids, tiny.EOT]

    encoded = [[encode(turn) for turn in script] for script in scripts]
    with closing(episodes):
        return episodes.replay(prompts, encoded, max_tokens)


@contextmanager
def serve_game(step_rewards):
    """Serve a game in OpenEnv's protocol, and yield its address. Its steps earn these rewards, and the last ends it.

    It starts at once. A real OpenEnv server takes seconds to import, so only the slow tests use one.
    """
    from websockets.sync.server import serve

    def answer_http(connection, request):
        if request.path != "/schema":
            return None
        return connection.respond(200, json.dumps({"action": {"properties": {"times": {"type": "integer"}}}}))

    def play(connection):
        remaining = list(step_rewards)
        for message in connection:
            data = {"observation": {"text": "on"}}
            if json.loads(message)["type"] == "step":
                data["reward"] = remaining.pop(0)
                data["done"] = not remaining
            connection.send(json.dumps({"type": "observation", "data": data}))

    with serve(play, "127.0.0.1", 0, process_request=answer_http) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.socket.getsockname()[1]}"
