"""From overrides or a Python call's settings to a resolved config."""

import subprocess
import sys

import pytest

from orarl.trainer.run.settings import config_from, load_config

HEAVY_IMPORTS = """import sys
from orarl.trainer.run.settings import load_config
load_config([])
print([name for name in ("torch", "transformers", "verl") if name in sys.modules])
"""


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        (r"data.oracle_template='<a>\n{{ answer }}'", "<a>\n{{ answer }}"),
        (r'rollout.stop=["\n","\t"]', ["\n", "\t"]),
        (r"rollout.stop=[\n]", ["\n"]),
        (
            r"data.instruction='Think.\nAnswer in \boxed{\text{x}}, x \neq 0.'",
            "Think.\nAnswer in \\boxed{\\text{x}}, x \\neq 0.",
        ),
        (r"data.instruction='Print \\n.'", r"Print \n."),
    ],
)
def test_a_typed_backslash_and_n_is_a_newline(override, expected):
    key = override.partition("=")[0]
    assert load_config([override]).settings()[key] == expected


def test_a_source_in_a_python_call_may_map_its_columns():
    source = {"path": "/rows.jsonl", "columns": {"answer": "gold"}}
    assert config_from({"data.train_files": [source]}).data.train_files == [source]


def test_resolving_a_config_loads_no_heavy_library():
    result = subprocess.run([sys.executable, "-c", HEAVY_IMPORTS], capture_output=True, text=True, check=True)
    assert result.stdout.strip() == "[]"


def test_python_and_the_command_have_the_same_defaults():
    assert config_from({}).settings() == load_config([]).settings()
