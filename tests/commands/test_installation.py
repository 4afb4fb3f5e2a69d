"""The package trains when it is installed from a wheel or from git, and shadows none of the user's modules."""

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
UV = Path(sys.executable).with_name("uv")


def build_wheel(clone):
    """Return the path of a wheel, which uv builds from the sdist."""
    subprocess.run([UV, "build", "--quiet", "--python", sys.executable, clone], check=True)
    (wheel,) = (clone / "dist").glob("*.whl")
    return wheel


def commit_to_git(clone):
    """Return the URL of a new repository with the files."""
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "."]):
        subprocess.run([*git, *arguments], cwd=clone, check=True, capture_output=True)
    return f"git+{clone.as_uri()}"


@pytest.fixture(params=[build_wheel, commit_to_git], ids=["wheel", "git"])
def site_packages(request, tmp_path):
    """Install a copy of the checkout into a folder, and delete the copy."""
    clone = tmp_path / "clone"
    site = tmp_path / "site"
    shutil.copytree(ROOT, clone, symlinks=True, ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info"))
    requirement = request.param(clone)
    install = [UV, "pip", "install", "--python", sys.executable, "--no-deps", "--target", site, requirement]
    subprocess.run(install, check=True)
    shutil.rmtree(clone)
    return site


def test_it_trains_when_installed_outside_the_checkout(site_packages, base, tmp_path):
    assert {path.name for path in site_packages.iterdir() if "." not in path.name} == {"orarl", "bin"}

    work = tmp_path / "work"
    work.mkdir()
    for name in ("trainer.py", "workers.py"):
        (work / name).write_text("raise SystemExit('a file of the user was imported')")

    def python(*arguments):
        environment = os.environ | {"PYTHONPATH": str(site_packages)}
        return subprocess.check_output([sys.executable, *arguments], cwd=work, env=environment, text=True)

    assert python("-c", "import orarl.workers; print(orarl.workers.__file__)").startswith(str(site_packages))
    python(site_packages / "bin" / "orarl", "train", *base, "trainer.output_dir=run")
    assert (work / "run" / "model" / "model.safetensors").is_file()
    python("-m", "orarl.report", "run")  # It needs the page's template, style and script.

    model = tiny_agent.save_model(tmp_path / "model")
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)
    (work / "example.py").write_text(example.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(model)))
    python("example.py")
