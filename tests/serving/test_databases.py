"""Logs, attribute tables and lists in a real PostgreSQL and in SQLite."""

import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from urllib.parse import quote, urlsplit

import pandas as pd
import pyarrow as pa
import pytest
from adbc_driver_postgresql import dbapi

import ns4ar_tf as ns
from ns4ar_tf.cli.main import main
from ns4ar_tf.connectors import databases
from ns4ar_tf.data.attributes import AttributeTable
from ns4ar_tf.errors import InputError
from ns4ar_tf.utils.urls import Url
from tests.servers import run_sql

LARGE_ID = 2**63 - 100  # float64 would round it
NEW_YEAR = 1_704_067_200
UUID = "0b1f0c52-7c1e-4a56-9f0e-3d2a5b6c7d8e"


@pytest.fixture(params=["postgresql", "sqlite"])
def url(request, tmp_path):
    if request.param == "postgresql":
        return request.getfixturevalue("postgres_url")
    return f"sqlite:///{tmp_path / 'my shop.db'}"


@pytest.fixture(scope="module")
def model(make_random_recommender):
    return make_random_recommender()


def execute(url, statement):
    if not url.startswith("sqlite"):
        return run_sql(url, statement)
    with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as connection:
        if statement.startswith("SELECT"):
            return connection.execute(statement).fetchall()
        return connection.executescript(statement)


def select_lists(url, table="lists"):
    return sorted(execute(url, f'SELECT "user", rank, item FROM {table}'))


def get_rows(frame):
    return sorted(frame[["user", "rank", "item"]].itertuples(index=False, name=None))


def test_a_table_and_a_query_are_read(url):
    execute(
        url,
        f"""CREATE TABLE "Shop ""events"";" ("user" text, item bigint, ordered_at timestamp);
        INSERT INTO "Shop ""events"";" VALUES ('007', {LARGE_ID}, '2024-01-01 00:00:00'),
            ('é', 5, '2024-01-01 00:00:30'), (NULL, 5, '2024-01-02 00:00:00')""",
    )
    query = 'SELECT *, item FROM "Shop ""events"";" WHERE item < 9 -- a comment\n;'
    dataset = ns.load(f'{url}?table=Shop "events";')
    assert dataset.to_frame()[["user", "item"]].values.tolist() == [
        ["007", str(LARGE_ID)],
        ["é", "5"],
    ]
    assert dataset.table.timestamps.tolist() == [NEW_YEAR, NEW_YEAR + 30]
    assert dataset.schema.integer_id_roles == ("item",)
    assert ns.load(url, query=query, item_column="item").user_ids.tolist() == ["é"]
    assert ns.load(f"{url}?query={quote(query)}", item_column="item").user_ids.tolist() == ["é"]


def test_postgres_types_are_read_as_their_text(postgres_url):
    run_sql(
        postgres_url,
        f"""CREATE SCHEMA shop; CREATE TYPE kind AS ENUM ('click', 'impression');
        CREATE TABLE shop.events (user_id uuid, item_id numeric(20), event kind, time timestamptz,
            details jsonb, address inet, duration interval);
        INSERT INTO shop.events VALUES
            ('{UUID}', {2**64}, 'click', '2024-01-01 01:00+01', '{{}}', '10.0.0.1', '1 day'),
            ('{UUID}', 7, 'impression', '2024-01-01 00:01+00', NULL, NULL, NULL);
        CREATE TABLE items (item_id int, tags kind[], price numeric(5, 2), stocked bool, day date);
        INSERT INTO items VALUES (7, '{{click,impression}}', 4.5, true, '2024-01-31'),
            (8, NULL, NULL, NULL, NULL)""",
    )
    dataset = ns.load(f"{postgres_url}?table=shop.events")
    assert (dataset.user_ids.tolist(), dataset.item_ids.tolist()) == ([UUID], ["7", str(2**64)])
    assert dataset.table.timestamps.tolist() == [NEW_YEAR, NEW_YEAR + 60]
    assert dataset.table.is_click.tolist() == [True, False]
    items = AttributeTable.read(f"{postgres_url}?table=items")
    assert {name: cells.tolist() for name, cells in items.columns.items()} == {
        "tags": ["click|impression", ""],
        "price": ["4.50", ""],
        "stocked": ["True", ""],
        "day": ["2024-01-31", ""],
    }


def test_a_sqlite_column_may_change_its_type_after_many_rows(tmp_path):
    url = f"sqlite:///{tmp_path / 'shop.db'}"
    rows = ", ".join(f"({index}, 1, NULL)" for index in range(1, 2001))
    execute(url, "CREATE TABLE events (user, item, note)")
    execute(url, f"INSERT INTO events VALUES {rows}, ('ann', x'ff00', 'late')")
    dataset = ns.load(f"{url}?table=events", item_column="item")
    assert (len(dataset.user_ids), dataset.item_ids.tolist()) == (2001, ["1", "ff00"])


def test_a_query_cannot_write(url):
    execute(url, "CREATE TABLE events (u text, i text); INSERT INTO events VALUES ('a', 'b')")
    for query in ("DELETE FROM events RETURNING *", "SELECT * FROM absent"):
        with pytest.raises(InputError, match="cannot be read"):
            ns.load(url, query=query)
    assert execute(url, "SELECT * FROM events") == [("a", "b")]


def test_lists_are_replaced_and_keep_their_views(url, model):
    table, out = '"My ""lists""; --"', f'{url}?table=My "lists"; --'
    model.write_recommendations(out, k=2)
    model.write_recommendations(out, k=3, titles=True)  # other columns
    execute(url, f"CREATE VIEW lists AS SELECT * FROM {table}")
    model.write_recommendations(out, ["u1", "é"], 4, titles=True)
    expected = model.recommend(["u1", "é"], 4, titles=True)
    assert select_lists(url) == get_rows(expected)
    actual = execute(url, "SELECT score, title FROM lists")
    assert sorted(actual) == sorted(zip(expected["score"], expected["title"], strict=True))
    model.write_recommendations(out, allow=[], titles=True)
    assert select_lists(url) == []


def test_a_table_that_we_did_not_write_is_kept(url, model):
    for name in ("lists", "extended"):
        model.write_recommendations(f"{url}?table={name}", k=1)
    execute(
        url,
        """CREATE TABLE copied AS SELECT * FROM lists; CREATE VIEW viewed AS SELECT * FROM lists;
        ALTER TABLE extended ADD COLUMN note text""",
    )
    for name in ("copied", "viewed", "extended"):
        with pytest.raises(InputError, match="ns4ar did not write it"):
            model.write_recommendations(f"{url}?table={name}", k=2)
        assert select_lists(url, name) == get_rows(model.recommend(k=1))
    with pytest.raises(InputError, match="is an input"):
        model.write_recommendations(f"{url}?table=lists", block_pairs=f"{url}?table=lists")


@pytest.mark.parametrize("column_count", [4, 3], ids=["delete", "drop"])
def test_a_failed_replacement_leaves_the_old_lists(url, model, column_count):
    model.write_recommendations(out := f"{url}?table=lists", k=1)
    expected = select_lists(url)
    batch = pa.RecordBatch.from_pandas(model.recommend(k=2).iloc[:, :column_count])
    concurrent_reads = []

    def iter_batches():
        yield batch
        if column_count == 4:  # readers wait for a dropped table
            concurrent_reads.append(select_lists(url))
        raise OSError("the disk failed")

    rows = pa.RecordBatchReader.from_batches(batch.schema, iter_batches())
    with pytest.raises(InputError, match="cannot be written"):
        databases.replace_table(Url.parse(out), rows)
    assert select_lists(url) == expected
    assert concurrent_reads == ([expected] if column_count == 4 else [])


def test_concurrent_writers_do_not_mix_their_rows(url, model):
    frame = model.recommend(k=5)

    def write_lists(_):
        rows = pa.Table.from_pandas(frame).to_reader()
        databases.replace_table(Url.parse(f"{url}?table=lists"), rows)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write_lists, range(8)))
    assert select_lists(url) == get_rows(frame)


def test_a_failed_connection_is_one_line_without_the_password(postgres_url, ns4ar):
    port = urlsplit(postgres_url).port
    for address, expected in {
        f"shop:p%40ss-secret@127.0.0.1:{port}/shop?": "authentication failed",
        f"shop@127.0.0.1:{port}/shop?password=secret&": "authentication failed",
        f"shop:secret@127.0.0.1:{port}/shop?unknown=1&": "invalid URI query parameter",
    }.items():
        message = ns4ar("inspect", f"--data=postgresql://{address}table=events", status=2)
        assert expected in message
        assert "secret" not in message
        assert message.count("\n") == 1


def test_commands_store_and_log_no_password(postgres_url, log_file, tmp_path, capfd):
    events = pd.read_csv(log_file).head(1500)
    items, users = events["item"].unique(), events["user"].unique()
    tables = {
        "events": events,
        "shown": events[["user", "item", "time"]].head(20),
        "items": pd.DataFrame({"item": items, "brand": [item[-1] for item in items]}),
        "users": pd.DataFrame({"user": users, "region": [user[-1] for user in users]}),
    }
    with dbapi.connect(postgres_url, autocommit=True) as connection, connection.cursor() as cursor:
        for name, frame in tables.items():
            cursor.adbc_ingest(name, pa.Table.from_pandas(frame))
    run, prefix = tmp_path / "run", f"{postgres_url}?table="
    table_flags = [f"--item_table={prefix}items", f"--user_table={prefix}users"]
    train = ["train", f"--data={postgres_url}", "--query=SELECT * FROM events", *table_flags]
    train += [f"--impressions={prefix}shown", f"--out={run}", "--resume", "--verbose"]
    train += ["--epochs=1", "--dim=4", "--sampler=uniform", "--signals=popularity", "--noserve"]
    recommend = ["recommend", f"--run={run}", f"--user_table={prefix}users", "--k=2"]
    assert main(train) == main(train) == main([*recommend, f"--out={prefix}lists"]) == 0
    model = ns.Recommender.load(run)
    assert select_lists(postgres_url) == get_rows(model.recommend(k=2))

    password, output = urlsplit(postgres_url).password, "".join(capfd.readouterr())
    assert "shop:***@" in output
    assert password not in output
    assert b"shop:***@" in (run / "config.json").read_bytes()
    events.to_csv(tmp_path / "log.csv", index=False)  # a file takes no query
    assert (
        main(
            [
                "train",
                f"--config={run}/config.json",
                f"--data={tmp_path}/log.csv",
                f"--out={tmp_path}/reused",
            ]
        )
        == 0
    )
    for path in filter(Path.is_file, run.rglob("*")):
        assert password.encode() not in path.read_bytes(), path
