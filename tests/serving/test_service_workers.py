"""A service on loopback with a bearer token, two workers and a request log."""

import json
import os
import shutil
import sys
from contextlib import ExitStack
from unittest.mock import Mock

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

import ns4ar_tf as ns
from experiments.service import open_connection, run_service, send_request, wait_until
from ns4ar_tf.serving.http import server

TOKEN = "s3cret"
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="The workers are forked.")


@pytest.fixture(scope="module")
def directory(run, tmp_path_factory):
    return shutil.copytree(run, tmp_path_factory.mktemp("workers") / "run")


@pytest.fixture(scope="module")
def service(directory):
    with (
        directory.with_name("requests.log").open("w") as log,
        run_service(directory, 2, TOKEN, log) as service,
    ):
        yield service


def fetch(service, path, authorization=f"Bearer {TOKEN}"):
    """The response to a GET on a new connection, and its text."""
    with open_connection(service.port) as connection:
        connection.request("GET", path, headers={"Authorization": authorization})
        response = connection.getresponse()
        return response, response.read().decode()


def get_metric(service, name, **labels):
    families = text_string_to_metric_families(fetch(service, "/metrics")[1])
    samples = (sample for family in families for sample in family.samples)
    return sum(s.value for s in samples if s.name == name and s.labels.items() >= labels.items())


def get_workers(service):
    return {p for p in psutil.Process(service.pid).children() if p.status() != "zombie"}


@needs_linux
def test_every_path_but_health_needs_the_token(service):
    paths = [*json.loads(fetch(service, "/openapi.json")[1])["paths"], "/docs", "/openapi.json"]
    for path in {*paths, "/health/", "/health/../metrics", "/missing"} - {"/health"}:
        response, _ = fetch(service, path, "")
        assert (response.status, response.headers["WWW-Authenticate"]) == (401, "Bearer")
    for value in ("Bearer", "Bearer s3cre", "Bearer s3crets", "Bearer é", "Basic s3cret", TOKEN):
        assert fetch(service, "/recommend?user=u1", value)[0].status == 401
    assert fetch(service, "/recommend?user=u1", f"bearer {TOKEN}")[0].status == 200
    assert json.loads(fetch(service, "/health", "")[1]) == {"status": "ok", "version": 1}
    assert "users" in json.loads(fetch(service, "/health")[1])


@needs_linux
def test_keep_alive_connections_reach_both_workers(service):
    wait_until(lambda: len(get_workers(service)) == 2)
    with ExitStack() as stack:
        for _ in range(8):
            send_request(stack.enter_context(open_connection(service.port)), "/health")
        for worker in get_workers(service):
            assert any(each.status == "ESTABLISHED" for each in worker.net_connections())


@needs_linux
def test_the_log_and_the_metrics_hold_no_id(service, directory):
    log = directory.with_name("requests.log")
    fetch(service, "/explain?user=private-id&item=i1")
    fetch(service, "/private-id")
    wait_until(lambda: log.read_text().count('"status": 404') == 2)
    entries = [json.loads(line) for line in log.read_text().splitlines()]
    assert {entry["path"] for entry in entries if entry["status"] == 404} == {"/explain", "other"}
    text = log.read_text() + fetch(service, "/metrics")[1]
    assert "private-id" not in text and TOKEN not in text


@needs_linux
def test_requests_and_counts_outlast_replaced_and_killed_workers(service, directory):
    def count_requests():
        return get_metric(service, "ns4ar_requests_total", path="/similar", status="200")

    def send_similar(connection):
        status, response = send_request(connection, "/similar?item=i1", token=TOKEN)
        assert status == 200
        versions.append(response["version"])
        return response["version"]

    versions, first_workers = [], get_workers(service)
    successor = ns.Recommender.load(directory, memory_map=False)
    successor.metrics["version"] = 7
    with open_connection(service.port) as connection:
        assert send_similar(connection) == 1
        successor.save(directory, overwrite=True)
        wait_until(lambda: send_similar(connection) == 7)  # on one keep-alive connection
    wait_until(
        lambda: not get_workers(service) & first_workers and count_requests() == len(versions)
    )

    killed = get_workers(service).pop()
    killed.kill()
    wait_until(lambda: len(get_workers(service) - {killed}) == 2)
    os.truncate(directory / "model.npz", 0)  # as `cp` does, which would crash a mapping
    wait_until(lambda: get_metric(service, "ns4ar_model_stale"))
    for _ in range(10):
        with open_connection(service.port) as connection:
            assert send_similar(connection) == 7
    wait_until(lambda: count_requests() == len(versions))
    assert get_metric(service, "ns4ar_model_version") == 7
    assert fetch(service, "/missing")[0].headers["Model-Version"] == "7"


@pytest.mark.parametrize(
    ("token", "flags", "message"),
    [
        (None, ["--host=0.0.0.0"], "Set NS4AR_API_TOKEN"),
        (None, ["--host=::"], "Set NS4AR_API_TOKEN"),
        (None, ["--host=0"], "Set NS4AR_API_TOKEN"),
        (None, ["--host=127.0.0.1.invalid"], "Set NS4AR_API_TOKEN"),
        ("", [], "not empty"),
        ("two words", [], "without spaces"),
        (None, ["--workers=0"], "at least 1"),
        (TOKEN, ["--host=0.0.0.0"], "would listen"),
        (None, ["--host=0.0.0.0", "--allow_unauthenticated"], "would listen"),
        (None, ["--host=::1"], "would listen"),
        (None, ["--host=localhost"], "would listen"),
    ],
)
def test_an_unguarded_host_is_refused_before_it_is_bound(token, flags, message, ns4ar, monkeypatch):
    monkeypatch.setattr(
        server.socket, "create_server", Mock(side_effect=OSError(0, "would listen"))
    )
    monkeypatch.delenv(server.TOKEN_VARIABLE, raising=False)
    if token is not None:
        monkeypatch.setenv(server.TOKEN_VARIABLE, token)
    assert message in ns4ar("serve", "--run=unused", *flags, status=2)
