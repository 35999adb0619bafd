"""Follows docs/tutorial.md on PostgreSQL, and then the pages that use its run."""

import io
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from urllib.error import URLError
from urllib.request import urlopen

import pandas as pd
import pytest

from tests.manual import ROOT, find_code_blocks, find_commands, read_page
from tests.servers import HOST, find_free_port, find_program, run_sql

TIMEOUT_SECONDS = 60


def read_section(heading):
    return read_page("tutorial").split(f"\n## {heading}\n")[1].split("\n## ")[0]


class Terminal:
    """Runs the manual's commands. `ns4ar` runs in this process, and other commands in Bash."""

    def __init__(self, ns4ar, monkeypatch):
        self.ns4ar, self.monkeypatch = ns4ar, monkeypatch
        self.port, self.background_processes = find_free_port(), []

    def run_commands(self, text):
        return [self.run_command(line) for line in find_commands(text)]

    def run_command(self, line):
        line = line.replace("8000", str(self.port))
        if line.startswith("export "):
            self.monkeypatch.setenv(*self.expand_words(line)[1].split("=", 1))
        elif line.endswith("&"):
            self.background_processes.append(subprocess.Popen(["bash", "-c", f"exec {line[:-1]}"]))
            self.wait_for_version(1)
        elif line.startswith("ns4ar "):
            status = re.search(r"# exits with status (\d)", line)
            return self.ns4ar(*self.expand_words(line)[1:], status=int(status[1]) if status else 0)
        else:
            return subprocess.check_output(["bash", "-c", line], text=True)
        return ""

    def expand_words(self, line):
        output = subprocess.check_output(["bash", "-c", rf"printf '%s\0' {line}"], text=True)
        return output.split("\0")[:-1]

    def wait_for_version(self, version):
        def get_version():
            try:
                with urlopen(f"http://{HOST}:{self.port}/health") as response:
                    return json.load(response)["version"]
            except URLError:
                return None

        wait_until(lambda: get_version() == version)


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.1)


@pytest.fixture
def terminal(ns4ar, postgres_url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    for directory in (find_program("psql").parent, Path(sys.executable).parent):
        monkeypatch.setenv("PATH", str(directory), prepend=os.pathsep)
    monkeypatch.setenv("DB", postgres_url)
    terminal = Terminal(ns4ar, monkeypatch)
    yield terminal
    for process in terminal.background_processes:
        process.terminate()
        process.wait()


def test_from_postgresql_to_an_http_answer(terminal, postgres_url):
    def run_section(heading):
        return terminal.run_commands(read_section(heading))

    def select_values(query):
        return [value for (value,) in run_sql(postgres_url, query)]

    def get_all_lists():
        return terminal.ns4ar("recommend", "--run=runs/shop")

    assert "customer_id" in run_section("Check the data")[1]
    lists = pd.read_csv(io.StringIO(run_section("Train")[1]))
    assert lists["title"].str.startswith("Coffee").all(), "the category that c1 prefers"

    answer = json.loads(run_section("Serve")[-1])
    items = {entry["item"] for entry in answer["lists"][0]["items"]}
    in_stock = set(select_values("SELECT sku FROM products WHERE stock > 0"))
    assert answer["version"] == 1 and len(items) == 3 and items <= in_stock

    (event_count,) = select_values(
        "SELECT count(*) FROM events WHERE created_at::date = '2025-03-01'"
    )
    assert f"Added {event_count} events" in run_section("Update each night")[1]
    assert set(select_values("SELECT item FROM recommendations")) <= in_stock
    assert select_values("SELECT count(*) FROM recommendations WHERE \"user\" = 'c1'") == [10]
    terminal.wait_for_version(2)
    updated_lists = get_all_lists()

    assert "100.0% of its new events are by one user" in run_section("A bad night")[1]
    assert get_all_lists() == updated_lists

    forced, restored = run_section("Roll back")
    assert "as version 3" in forced and "Restored version 2" in restored
    assert get_all_lists() == updated_lists
    terminal.wait_for_version(2)

    for text in map(read_page, ("recommending", "export")):
        assert all(terminal.run_commands(text))
        for program in find_code_blocks(text, "python"):
            exec(program, {})

    run_section("Delete a customer")
    request = find_commands(read_section("Delete a customer"))[-1]
    wait_until(lambda: '"source": "trending"' in terminal.run_command(request))
    terminal.ns4ar("rollback", "--run=runs/shop")
    assert "c1" in terminal.ns4ar("recommend", "--run=runs/shop", "--users=c1", status=2)
