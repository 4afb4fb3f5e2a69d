import re

from orarl.models import CallFormat, Family
from orarl.tools import Call


class Olmo(Family):
    shares_prefix = True


class BracketCalls(CallFormat):
    instruction = "To use a tool, write [NAME TIMES]."

    def write(self, call):
        return f"[{call.name} {call.arguments['times']}]"

    def read(self, turn, parameters):
        return [Call(name, {"times": int(times)}) for name, times in re.findall(r"\[(\w+) (\d)\]", turn)]


class Brackets(Olmo):
    calls = BracketCalls()
