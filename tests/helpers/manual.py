"""Read the pages of the manual, and the code blocks in them."""

import re

from tests.helpers.runs import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(language):
    """List the manual's code blocks in this language, in the order of its pages."""
    found = []
    for page in PAGES:
        found += re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)
    return found
