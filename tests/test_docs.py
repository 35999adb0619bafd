"""The manual's commands parse, its programs run, and its tables match the result files.

test_tutorial.py runs the pages that need the tutorial's run.
"""

import re
import shlex
from functools import partial
from itertools import takewhile

import pytest

from experiments.publish import fill_tables
from ns4ar_tf import simulate
from ns4ar_tf.cli.commands import COMMANDS
from tests.manual import ROOT, find_code_blocks, find_commands, read_page

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("name", ["training", "extending", "signals"])
def test_programs_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("ns4ar_tf.data.loading.simulate", partial(simulate, 300, 200, 15))
    programs = find_code_blocks(read_page(name), "python")
    assert programs
    for program in programs:
        exec(program, {})


def test_commands_have_valid_flags():
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    lines = [line for line in find_commands(text) if line.startswith("ns4ar ")]
    assert len(lines) > 20
    for line in lines:
        _, name, *words = shlex.split(line, comments=True)
        COMMANDS[name].parse_arguments(list(takewhile(lambda word: word[0] not in "&|>", words)))


def find_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_tables_and_links_are_current(page):
    text = page.read_text(encoding="utf-8")
    assert fill_tables(text) == text, "run `make results FLAGS=--studies=none`"
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        path = page.parent / (target or page.name)
        assert path.exists(), target
        assert not anchor or anchor in find_anchors(path), f"{target}#{anchor}"
