"""Vision models for which every turn is a call, so that random weights play episodes."""

from orarl.models import FAMILIES, CallFormat
from orarl.tools import Call


class EagerCalls(CallFormat):
    instruction = "Go on."

    def read(self, turn, parameters):
        return [Call("echo", {"times": 1 + len(turn) % 2})]


for kind in ("qwen2_5_vl", "qwen3_vl", "qwen3_5", "qwen4", "smolvlm"):
    globals()[kind] = type(kind, (FAMILIES[kind],), {"calls": EagerCalls()})
