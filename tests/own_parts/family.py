import re

from orarl.models import Family
from orarl.tools import Call


class Olmo(Family):
    shares_prefix = True


class Brackets(Olmo):
    call_instruction = "To use a tool, write [NAME TIMES]."

    def write_call(self, call):
        return f"[{call.name} {call.arguments['times']}]"

    def read_call(self, turn):
        found = re.search(r"\[(\w+) (\d)\]", turn)
        return found and Call(found[1], {"times": int(found[2])})
