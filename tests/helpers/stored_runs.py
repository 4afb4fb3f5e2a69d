"""Run folders that releases wrote, and ways to look at what a run folder holds."""

from tests.helpers.runs import ROOT

FIXTURES = sorted((ROOT / "tests" / "fixtures").glob("format_*"))
FORMAT_1 = ROOT / "tests" / "fixtures" / "format_1"
FORMAT_2 = ROOT / "tests" / "fixtures" / "format_2"


def folder_contents(folder):
    """Return the bytes of every file but the lock."""
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def files_holding(folder, secret):
    return [path for path, content in folder_contents(folder).items() if secret.encode() in content]


def recorded(run):
    """Return the step, kind and subject of each change that the run recorded."""
    return [(change.step, change.kind, change.subject) for change in run.changes()]


def recorded_text(run):
    return "\n".join(change.text for change in run.changes())
