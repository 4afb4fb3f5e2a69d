"""Measure tables of docs/performance.md again, and write them into the page with their commands and the machine.

ORARL_DATA=... python scripts/benchmarks/publish.py TABLE [TABLE ...]

Run nothing else meanwhile. On two cores, `steps` takes an hour, and each of the others at most half of that.
`learning` only prints what learning/suite.py has measured.
"""

import argparse
import os
import re
import subprocess
import sys
from pathlib import Path

import torch
from commits import ROOT

from orarl.workers.backends.device import cpu_has_bfloat16

PAGE = ROOT / "docs" / "performance.md"
OUR_TRAINERS = "--trainers orarl orarl:float32"
# The commands whose output makes up each table.
TABLES = {
    "steps": [
        f"speed.py xquad {OUR_TRAINERS} --once trl:search --steps 4 --rounds 2",
        f"speed.py long_answers {OUR_TRAINERS} --once trl:search --rounds 2",
        "speed.py document --trainers orarl trl --steps 1",
        "speed.py paragraphs long_prompts clip --trainers orarl",
    ],
    "sampling": ["sampling.py"],
    "samplers": ["busy_samplers.py"],
    "features": ["features.py"],
    "first-runs": ["first_runs.py between timelines tickets"],
    "precision": ["first_runs.py xquad xquad-float32 xquad-stale"],
    "learning": ["learning/suite.py --seeds"],
    "tools": ["first_runs.py tools tools-sft"],
    "agent": ["first_runs.py agent agent-sft"],
    "agent-speed": ["agent_calls.py"],
}


def describe_machine() -> str:
    """Return the number and the kind of this machine's cores."""
    cpu_info = dict(re.findall(r"^(.+?)\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M))
    instruction_set = torch.backends.cpu.get_cpu_capability().replace("AVX512", "AVX-512")
    if cpu_has_bfloat16():
        instruction_set += " and bfloat16"
    return f"{os.cpu_count()} cores of an {cpu_info['model name']} with {instruction_set}"


def run_benchmark(command: str) -> list[str]:
    """Run a script of this folder, show its output as it comes, and return the lines that belong to a table."""
    script, *arguments = command.split()
    script_path = Path(__file__).parent / script
    table_lines = []
    with subprocess.Popen([sys.executable, script_path, *arguments], stdout=subprocess.PIPE, encoding="utf-8") as child:
        assert child.stdout is not None
        for line in child.stdout:
            print(line, end="", flush=True)
            if line.startswith("|"):
                table_lines.append(line)
    if child.returncode != 0:
        sys.exit(f"{command} failed, so the page is as it was.")
    return table_lines


def publish(name: str) -> None:
    """Measure one of `TABLES`, and replace what stands between its two markers in the page."""
    lines = []
    for command in TABLES[name]:
        lines += run_benchmark(command)
    table = "".join(dict.fromkeys(lines))  # every command prints the heading, which the table needs once
    commands = ", ".join(f"`{command}`" for command in TABLES[name])
    section = f"\n{table}\nMeasured on {describe_machine()}, by {commands}.\n\n"

    before, start_marker, rest = PAGE.read_text().partition(f"<!-- publish.py {name} -->\n")
    after = rest[rest.index("<!-- end -->") :]
    PAGE.write_text(before + start_marker + section + after)


def main() -> None:
    """Publish each table that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tables", nargs="+", choices=TABLES)
    for table in parser.parse_args().tables:
        publish(table)


if __name__ == "__main__":
    main()
