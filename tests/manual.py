"""Reads the examples of the manual."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def read_page(name):
    return (ROOT / "docs" / f"{name}.md").read_text(encoding="utf-8")


def find_code_blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def find_commands(text):
    """The lines of the `sh` blocks in `text`, with continuation lines joined."""
    return "".join(find_code_blocks(text, "sh")).replace("\\\n", "").splitlines()
