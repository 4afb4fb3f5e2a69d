"""Measure tables of docs/performance.md again, and write them into the page with their commands and the machine.

ORARL_DATA=... python scripts/benchmarks/publish.py TABLE [TABLE ...]

Run nothing else meanwhile. On two cores, `steps` takes an hour, and each of the others at most half of that.
`learning` measures only what learning/figures.json lacks; without that file it takes hours.
"""

import argparse
import os
import re
import subprocess
import sys
from pathlib import Path

import torch
from commits import ROOT

PAGE, RELEASE = ROOT / "docs" / "performance.md", "5c3730e"
OURS = f"--trainers orarl@{RELEASE} orarl"
TABLES = {
    "steps": [
        f"speed.py xquad {OURS} --once grpo trl --rounds 3",
        f"speed.py paragraphs {OURS} --once trl --rounds 3",
        f"speed.py long_prompts long_answers {OURS} --once grpo trl --rounds 3 --steps 2",
        f"speed.py document {OURS} --once trl --steps 1",
        f"speed.py clip {OURS} --steps 2",
    ],
    "waiting": [f"waiting.py {RELEASE}"],
    "first-runs": ["first_runs.py default default-auto default-grpo tickets tickets-auto"],
    "learning": ["learning/suite.py timelines xquad sums numbers"],
    "tools": ["first_runs.py tools tools-sft tools-grpo"],
    "game": ["first_runs.py maze maze-sft maze-orarl"],
}


def machine() -> str:
    facts = dict(re.findall(r"^(.+?)\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M))
    instructions = torch.backends.cpu.get_cpu_capability().replace("AVX512", "AVX-512")
    return f"{os.cpu_count()} cores of an {facts['model name']} with {instructions}"


def table_lines(command: str) -> list[str]:
    script, *arguments = command.split()
    lines = []
    with subprocess.Popen(
        [sys.executable, Path(__file__).parent / script, *arguments], stdout=subprocess.PIPE
    ) as child:
        for line in map(bytes.decode, child.stdout or ()):
            print(line, end="", flush=True)
            lines += [line] * line.startswith("|")
    if child.returncode:
        sys.exit(f"{command} failed, so the page is as it was.")
    return lines


def publish(name: str) -> None:
    rows = dict.fromkeys(line for command in TABLES[name] for line in table_lines(command))  # one heading serves all
    commands = ", ".join(f"`{command}`" for command in TABLES[name])
    before, opening, rest = PAGE.read_text().partition(f"<!-- publish.py {name} -->\n")
    after = rest[rest.index("<!-- end -->") :]
    PAGE.write_text(f"{before}{opening}\n{''.join(rows)}\nMeasured on {machine()}, by {commands}.\n\n{after}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tables", nargs="+", choices=TABLES)
    for table in parser.parse_args().tables:
        publish(table)
