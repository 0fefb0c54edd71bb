"""Every Python example in the README and the docs runs, and prints what the page shows.

With JAXLOGREG_FIGURES=docs/figures, the figures that the examples save are copied there.
"""

import os
import re
import shlex
import shutil
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

from jaxlogreg.cli import main
from tests.support import shared_file

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def copy_data(code, directory):
    for name in ("CHDAGE.txt", "titanic.csv", "nhanes.csv", "a9a.libsvm"):
        if name in code:
            shutil.copy(shared_file(name), directory)


def test_commands(tmp_path, monkeypatch):
    (lines,) = blocks(ROOT / "docs" / "command-line.md", "sh")
    copy_data(lines, tmp_path)
    monkeypatch.chdir(tmp_path)
    assert [main(shlex.split(line)[1:]) for line in lines.splitlines()] == [0] * 4


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_examples(page, tmp_path, monkeypatch, capsys):
    code = "\n".join(blocks(page, "python"))
    copy_data(code, tmp_path)
    monkeypatch.chdir(tmp_path)
    exec(compile(code, str(page), "exec"), {"__name__": __name__})
    plt.close("all")
    printed = capsys.readouterr().out
    for shown in blocks(page, "text"):
        assert shown in printed
    for name in re.findall(r'savefig\("(.*?)"', code):
        assert (tmp_path / name).stat().st_size > 0
        if directory := os.environ.get("JAXLOGREG_FIGURES"):
            shutil.copy(tmp_path / name, ROOT / directory)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
