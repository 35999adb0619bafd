"""A real server on loopback."""

import json
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest.mock import Mock

import pytest

import ns4ar_tf as ns
from experiments.service import open_connection, run_service, send_request
from ns4ar_tf.ranking.pipeline import RankingPipeline
from ns4ar_tf.ranking.weighted_sum import WeightedSumScorer
from ns4ar_tf.serving.http.reloader import RunReloader, ServedRun


def save_model(serving_model, template, directory):
    model = ns.Recommender.load(template)
    model._run = replace(model._run, model=serving_model)
    model.save(directory, overwrite=True)


@pytest.fixture(scope="module")
def directory(run, make_random_recommender, tmp_path_factory):
    directory = tmp_path_factory.mktemp("served")
    save_model(make_random_recommender().serving_model, run, directory)
    return directory


@pytest.fixture(scope="module")
def port(directory):
    with run_service(directory) as service:
        yield service.port


@pytest.fixture
def connection(port):
    with open_connection(port) as connection:
        yield connection


def get_rows(response, query_key="user"):
    return [
        [ranked_list[query_key], *entry.values()]
        for ranked_list in response["lists"]
        for entry in ranked_list["items"]
    ]


@pytest.mark.parametrize(
    "body",
    [
        {"users": ["u1", 17850], "k": 3, "titles": True},
        {"history": ["i2", 7], "block": ["i3"], "where": ["price<8"], "max_per": ["brand:1"]},
        {"users": ["u1"], "history": ["i29"], "exclude_clicked": False, "exclude_shown": True},
        {"histories": [["i1"], ["i2", "gone"]], "allow": ["i4", "i5"]},
        {"histories": {"u2": ["i29"], "ann": []}, "fallback": True, "block": {"ann": ["i1"]}},
        {"users": ["u1"], "boost": ["brand=x:1e3", "price<3:0.5"]},
        {"candidates": {"u1": ["i29", "i28"], "u2": ["i29"]}},
        {"users": ["u1"], "max_repeats": 1, "history": ["i2"], "history_events": ["impression"]},
    ],
)
def test_it_answers_as_recommend_does(connection, make_random_recommender, body):
    status, response = send_request(connection, "/recommend", body)
    expected = (
        make_random_recommender()
        .recommend(**body)
        .drop(columns=["rank", "source"], errors="ignore")
    )
    assert status == 200 and get_rows(response) == expected.to_numpy().tolist() != []


def test_complements_of_a_cart(connection, make_random_recommender):
    body = {"cart": ["i1", "i2"], "relation": "complementary"}
    expected = make_random_recommender().similar_items(**body).drop(columns="rank")
    response = send_request(connection, "/similar", body)
    assert get_rows(response[1], "query") == expected.to_numpy().tolist()
    assert send_request(connection, "/similar?cart=i1&cart=i2&relation=complementary") == response


def test_users_for_an_item(connection, make_random_recommender):
    expected = make_random_recommender().recommend_users(7, 3, block="u1")
    _, response = send_request(connection, "/recommend-users?item=7&k=3&block=u1")
    users = expected[["user", "score"]].to_dict("records")
    assert response == {"version": 1, "lists": [{"item": "7", "users": users}]}


def test_an_explanation_names_no_other_user(connection, make_random_recommender):
    expected = make_random_recommender().explain("u1", "i5")
    _, actual = send_request(connection, "/explain", {"user": "u1", "item": "i5", "k": 2})
    assert actual == send_request(connection, "/explain?user=u1&item=i5&k=2")[1]
    assert (actual["rank"], actual["signals"]) == (expected.rank, expected.signals)
    assert [(e["item"], e["paths"], e["signals"]["near"]) for e in actual["history"]] == list(
        expected.clicks.head(2)[["click", "paths", "near"]].itertuples(index=False)
    )
    assert expected.clicks["paths"].head(2).any()
    assert set(re.findall(r"u\d+", json.dumps(actual))) == {"u1"}


def test_metrics_count_the_lists_by_source(connection):
    def count_trending_lists():
        connection.request("GET", "/metrics")
        text = connection.getresponse().read().decode()
        return sum(map(float, re.findall(r'ns4ar_lists_total\{source="trending"\} (.*)', text)))

    count = count_trending_lists()
    send_request(connection, "/recommend?user=u1&user=ann&user=bob&fallback=true")
    assert count_trending_lists() == count + 2


def test_similar_health_and_the_page(connection, make_random_recommender):
    expected = (
        make_random_recommender()
        .similar_items(["i1", "i2"], 2, where="price<8")
        .drop(columns="rank")
    )
    body = {"items": ["i1", "i2"], "k": 2, "where": ["price<8"]}
    assert (
        get_rows(send_request(connection, "/similar", body)[1], "query")
        == expected.to_numpy().tolist()
    )
    query_response = send_request(connection, "/similar?item=i1&item=i2&k=2&where=price%3C8")
    assert query_response == send_request(connection, "/similar", body)
    lists = send_request(connection, "/recommend?user=u1&user=who&fallback=true&allow=gone")[1][
        "lists"
    ]
    assert [(ranked_list["source"], ranked_list["items"]) for ranked_list in lists] == [
        ("user", []),
        ("trending", []),
    ]
    assert send_request(connection, "/health")[1].items() >= {"status": "ok", "items": 30}.items()
    paths = send_request(connection, "/openapi.json")[1]["paths"]
    assert set(paths) == {
        "/recommend",
        "/similar",
        "/recommend-users",
        "/explain",
        "/health",
        "/metrics",
    }
    connection.request("GET", "/docs")
    assert b"openapi.json" in connection.getresponse().read()


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("/recommend", {"users": ["nobody"]}, 404, "Unknown user 'nobody'"),
        ("/similar?item=gone", None, 404, "Unknown item 'gone'"),
        ("/explain?user=u1", None, 422, "item: "),
        ("/explain", {"user": "nobody", "item": 7}, 404, "Unknown user 'nobody'"),
        ("/recommend-users", {}, 422, "Give the items to"),
        ("/recommend", {"history": ["gone"]}, 422, "set fallback for"),
        ("/recommend?user=u1&max_repeats=1&exclude_clicked=true", None, 422, "exclude_clicked le"),
        ("/recommend", {"user_attributes": {"age": 3}}, 422, "user_attributes needs"),
        ("/recommend?user=u1&boost=brand=x", None, 422, "boost should be"),
        ("/similar", None, 422, "Give items .* or a cart"),
        ("/similar?item=i1&relation=same", None, 422, "relation: .*complementary"),
        ("/similar", {"cart": ["i1"] * 257}, 422, "256 items"),
        ("/recommend", {}, 422, "Give users"),
        ("/recommend", None, 422, "Give users"),
        ("/recommend", {"candidates": ["i1"]}, 422, "Give users"),
        ("/recommend", {"users": ["u1"], "k": 1001}, 422, "k: .* 1000"),
        ("/recommend", {"users": ["u1"], "k": float("nan")}, 422, "k: "),
        ("/recommend", {"users": ["u1"] * 257}, 422, "users: .* 256"),
        ("/recommend", {"histories": [["i1"]] * 257}, 422, "256 lists"),
        ("/recommend", {"histories": "log.csv"}, 422, "histories: "),
        ("/recommend", {"users": ["\ud800"]}, 422, "users: "),
        ("/recommend", {"users": ["u1"], "blok": []}, 422, "blok: "),
        ("/recommend?user=u1&blok=i1", None, 422, "blok: "),
        ("/recommend?user=u1&users=u2", None, 422, "users: "),
        ("/recommend?user=u1&k=3&k=5", None, 422, "k is given more than once"),
        ("/recommend?k=3", {"users": ["u1"]}, 422, "k belongs in the body"),
        ("/recommend?history=i1&history_events=wish", None, 422, "no event type 'wish'"),
        ("/recommend", {"users": ["u1"], "block_pairs": "log.csv"}, 422, "block_pairs: "),
        ("/recommend?user=" + "u" * 1001, None, 422, "user: "),
        ("/recommend", {"users": ["u1"], "where": ["title<3"]}, 422, "compares plain numbers"),
        ("/recommend", {"history": ["i1"] * 200_000}, 413, "1,000,000 bytes"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_is_refused_clearly(connection, path, body, status, message):
    actual, response = send_request(connection, path, body)
    assert actual == status and re.search(message, response["detail"])
    assert "--" not in response["detail"]


@pytest.mark.parametrize(
    ("path", "body", "expected"),
    [
        ("/recommend?user=u1&block=i1,i2&block=i3", None, {"block": ["i1,i2"]}),
        ("/recommend?user=u1&block=i1", None, None),
        ("/similar?item=i1&allow=i2&allow=gone", None, {"allow": ["gone"]}),
        ("/recommend", {"users": ["u1"], "block": [46, 7]}, {"block": ["46"]}),
        ("/recommend", {"users": ["u1"], "where": ["brand=q"]}, {"where": ["brand=q"]}),
        (
            "/recommend",
            {"users": ["u1"], "histories": {"U1": ["i1"]}, "candidates": {"u1": ["gone", "gone"]}},
            {"histories": ["U1"], "candidates": ["gone"]},
        ),
        ("/recommend", {"history": ["i1", "gone"]}, {"history": ["gone"]}),
    ],
)
def test_the_response_names_what_matched_nothing(connection, path, body, expected):
    status, response = send_request(connection, path, body)
    assert (status, response.get("unmatched")) == (200, expected)


def test_malformed_and_chunked_bodies(connection):
    for body, status in (
        (b"{users", 422),
        (b'{"users": ["u1"], "block": ["i1"], "block": ["i2"]}', 422),
        (iter([b" " * 600_000] * 2), 413),
    ):
        connection.request("POST", "/recommend", body, {"Content-Type": "application/json"})
        response = connection.getresponse()
        assert response.status == status and json.loads(response.read())["detail"]


def test_no_request_fails_while_the_run_is_replaced(port, directory, run, make_random_recommender):
    old = make_random_recommender().serving_model
    new = replace(
        old,
        pipeline=RankingPipeline(
            WeightedSumScorer(old.pipeline.retriever.signals, {"embeddings": -1.0})
        ),
    )
    lists = [
        type(make_random_recommender())(serving_model).recommend("u1")["item"].tolist()
        for serving_model in (old, new)
    ]
    done = threading.Event()

    def run_client():
        seen = set()
        with open_connection(port) as connection:
            while not done.is_set():
                status, response = send_request(connection, "/recommend?user=u1")
                assert status == 200
                seen.add(lists.index([row[1] for row in get_rows(response)]))
        return seen

    def wait_until_serving(status, items):
        deadline = time.monotonic() + 60
        with open_connection(port) as connection:
            while (status, items) != (
                send_request(connection, "/health")[1]["status"],
                [row[1] for row in get_rows(send_request(connection, "/recommend?user=u1")[1])],
            ):
                assert time.monotonic() < deadline

    with ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(run_client) for _ in range(4)]
        try:
            save_model(new, run, directory)
            wait_until_serving("ok", lists[1])
            (directory / "model.npz").write_bytes(b"damaged")
            (directory / "metrics.json").touch()
            wait_until_serving("stale", lists[1])
            shutil.rmtree(directory)
            save_model(old, run, directory)
            wait_until_serving("ok", lists[0])
        finally:
            done.set()
    assert [run_client.result() for run_client in clients] == [{0, 1}] * 4


def test_a_failed_load_is_retried_without_a_new_version(make_random_recommender):
    old, new = (ServedRun(make_random_recommender().handler, version) for version in (1, 2))
    load_run = Mock(side_effect=[old, OSError("half copied"), OSError("half copied"), new])
    reloader = RunReloader(load_run, lambda: min(load_run.call_count, 1))
    states = [(reloader.poll_run(), reloader.error_message, reloader.run) for _ in range(4)]
    assert states[:2] == [(True, "half copied", old), (False, "half copied", old)]
    assert states[2:] == [(True, None, new), (False, None, new)]


def test_sigterm_ends_the_server_despite_a_stalled_upload(directory):
    script = (
        "from ns4ar_tf.cli.main import main; from ns4ar_tf.serving.http import server;"
        "server.SHUTDOWN_TIMEOUT_SECONDS = 0.2; main()"
    )
    command = [sys.executable, "-c", script, "serve", f"--run={directory}", "--port=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            port = int(re.search(r"127\.0\.0\.1:(\d+)", process.stderr.readline())[1])
            with open_connection(port) as connection:
                connection.putrequest("POST", "/recommend")
                connection.putheader("Content-Length", "100")
                connection.putheader("Expect", "100-continue")
                connection.endheaders()
                assert b"100 Continue" in connection.sock.recv(100)  # the server awaits the body
                process.terminate()
                assert process.wait(timeout=10) == -signal.SIGTERM
                assert "Traceback" not in process.stderr.read()
        finally:
            process.kill()


def test_startup_errors_get_one_line(run, ns4ar, tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        assert "--port" in ns4ar("serve", f"--run={run}", f"--port={port}", status=2)
    assert "65535" in ns4ar("serve", f"--run={run}", "--port=70000", status=2)
    assert "not a run" in ns4ar("serve", f"--run={tmp_path}", "--port=0", status=2)
    monkeypatch.delitem(sys.modules, "ns4ar_tf.serving.http.server")
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert "[serve]" in ns4ar("serve", f"--run={run}", "--port=0", status=2)
