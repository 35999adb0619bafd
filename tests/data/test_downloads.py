"""Named data sets, against a server on this machine."""

import hashlib
import io
import socket
import tarfile
import threading
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from ns4ar_tf.data import load
from ns4ar_tf.data.readers.published import PUBLISHED_DATASETS, PublishedDataset
from ns4ar_tf.errors import InputError

FILES = ("train.txt", "test.txt")
COUNTS = {"train": 3, "test": 1}


@pytest.fixture
def data_dir(tmp_path, monkeypatch):
    monkeypatch.setenv("NS4AR_DATA_DIR", str(tmp_path / "data"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return tmp_path / "data"


@pytest.fixture
def url(write, tmp_path, data_dir, monkeypatch):
    """Serves the set "tiny"."""
    write("0 1 2\n1 2\n", "site/train.txt")
    write("0 3\n1\n", "site/test.txt")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path / "site")
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setitem(PUBLISHED_DATASETS, "tiny", PublishedDataset(url, FILES, COUNTS))
        yield url
        server.shutdown()


def test_downloaded_once(url, tmp_path, data_dir):
    assert load("tiny").summary()["clicks"] == 4
    (tmp_path / "site/train.txt").unlink()
    assert load("tiny").summary()["clicks"] == 4
    assert [path.name for path in data_dir.iterdir()] == ["tiny"]


@pytest.mark.parametrize(
    ("content", "message"),
    [("0 3\n1 3\n", "2 test clicks, not 1"), ("<html>", "something else"), (None, "404")],
)
def test_a_wrong_download_leaves_nothing(content, message, url, write, data_dir):
    path = write(content or "", "site/test.txt")
    if content is None:
        path.unlink()
    with pytest.raises(InputError, match=message):
        load("tiny")
    assert not list(data_dir.iterdir())


def test_gaps_among_the_ids_do_not_spoil_a_download(url, write):
    write("0 1 200\n50 200\n", "site/train.txt")
    assert load("tiny").shape == (2, 3)


def test_without_a_network_the_error_says_what_to_put_where(data_dir, write, monkeypatch, caplog):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        monkeypatch.setitem(PUBLISHED_DATASETS, "tiny", PublishedDataset(url, FILES, COUNTS))
        with pytest.raises(InputError) as error:
            load("tiny")
        assert f"{url}/test.txt into the directory {data_dir / 'tiny'}" in str(error.value)
        write("0 1 2\n1 2\n", "data/tiny/train.txt")
        assert load("tiny").summary()["clicks"] == 3
    assert "is not the published tiny" in caplog.text


def test_a_data_directory_that_cannot_be_written(url, write):
    write("a file in the way", "data")
    with pytest.raises(InputError, match="NS4AR_DATA_DIR"):
        load("tiny")


def test_an_archive_is_checked_by_its_hash(url, write, states, monkeypatch):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for item, name in enumerate(["standard_a", "standard_b", "random_a"]):
            log = write(f"user_id,video_id,is_click\n1,{item},1\n")
            archive.add(log, f"Set/data/log_{name}_pure.csv")
    write(buffer.getvalue(), "site/set.tar.gz")
    published = replace(PUBLISHED_DATASETS["kuairand"], url=url, files=("set.tar.gz",))
    monkeypatch.setitem(PUBLISHED_DATASETS, "tiny", published)
    with pytest.raises(InputError, match="MD5"):
        load("tiny")
    md5 = hashlib.md5(buffer.getvalue()).hexdigest()
    monkeypatch.setitem(PUBLISHED_DATASETS, "tiny", replace(published, md5=md5))
    assert states(load("tiny"))[0] == {"1 0", "1 1"}
