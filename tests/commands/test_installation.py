import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import tiny_agent
from tests.helpers.runs import ROOT

pytestmark = pytest.mark.slow
UV = str(Path(sys.executable).with_name("uv"))


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_trains_when_installed_outside_the_checkout(source, base, tmp_path):
    clone, site, work = tmp_path / "clone", tmp_path / "site", tmp_path / "work"
    shutil.copytree(ROOT, clone, symlinks=True, ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info"))
    if source == "wheel":  # built from the sdist
        subprocess.run([UV, "build", "--quiet", "--python", sys.executable, clone], check=True)
        (requirement,) = (clone / "dist").glob("*.whl")
    else:
        for step in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "."],
        ):
            subprocess.run(["git", *step], cwd=clone, check=True, capture_output=True)
        requirement = f"git+{clone.as_uri()}"
    subprocess.run(
        [UV, "pip", "install", "--python", sys.executable, "--no-deps", "--target", site, requirement], check=True
    )
    shutil.rmtree(clone)
    assert {path.name for path in site.iterdir() if "." not in path.name} == {"orarl"}

    work.mkdir()
    for name in ("trainer.py", "workers.py"):
        (work / name).write_text("raise SystemExit('a file of the user was imported')")
    options = {"cwd": work, "env": os.environ | {"PYTHONPATH": str(site)}}
    where = subprocess.check_output([sys.executable, "-c", "import orarl.workers as w; print(w.__file__)"], **options)
    assert where.decode().startswith(str(site))
    subprocess.run([sys.executable, "-m", "orarl.main", *base, "trainer.output_dir=run"], check=True, **options)
    assert (work / "run" / "model" / "model.safetensors").is_file()
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)
    model = tiny_agent.save_model(tmp_path / "model")
    (work / "example.py").write_text(example.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(model)))
    subprocess.run([sys.executable, "example.py"], check=True, **options)
