"""User tables, on a simulated shop whose users mostly click the ten items of their own city."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import ns4ar_tf as ns
from experiments.service import open_connection, run_service, send_request
from ns4ar_tf.data.attributes import AttributeTable
from ns4ar_tf.data.attributes.encoding import EncodedTable
from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.runs.inputs import read_inputs
from ns4ar_tf.signals.user_attributes import UserAttributes
from ns4ar_tf.training.config import Config

CITIES = ["Oslo", "Lima", "Pune"]


def get_cities(lists):
    """The cities of each user's items."""
    return lists["item"].str[:4].groupby(lists["user"]).agg(set).to_dict()


@pytest.fixture(scope="module")
def users():
    """Users 0 to 299 have events, and 300 to 302 do not."""
    ids = np.arange(303)
    table = pd.DataFrame({"user": ids.astype(str), "city": np.resize(CITIES, 303), "age": ids // 6})
    return pd.concat([table, pd.DataFrame({"user": ["blank"], "city": [""]})])


@pytest.fixture(scope="module")
def clicks():
    rng, users = np.random.default_rng(0), np.repeat(np.arange(300), 4)
    cities = np.where(rng.random(len(users)) < 0.7, users % 3, rng.integers(3, size=len(users)))
    items = [f"{CITIES[city]}{rng.integers(10)}" for city in cities]
    times = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(60, size=len(users)), "D")
    return pd.DataFrame({"user": users.astype(str), "item": items, "time": times})


@pytest.fixture(scope="module")
def run(make_recommender, users, clicks, tmp_path_factory):
    directory = tmp_path_factory.mktemp("user_table")
    make_recommender(user_table=users, signals="user_attributes").fit(clicks, directory)
    return directory


@pytest.fixture
def model(run):
    return ns.Recommender.load(run)


def test_encoding_is_fixed_at_fitting():
    cells = {"user": range(20), "age": range(20), "likes": ["tea|Jazz", "tea"] * 10}
    cells |= {"name": [f"n{n}" for n in range(20)], "born": pd.date_range("1960", periods=20)}
    encoded = EncodedTable.from_table(AttributeTable.read(pd.DataFrame(cells), entity="user"))
    assert encoded.features.shape == (20, 10 + 2 + 0 + 10)
    cells = {"Age": ["99", "old"], "likes": ["JAZZ|golf", "golf"]}
    cells |= {"user": ["a", "b"], "name": "n1", "born": ["1950-05-05", ""]}
    features, unmatched = encoded.encode_rows(
        AttributeTable.read(pd.DataFrame(cells), entity="user")
    )
    assert features.tolil().rows.tolist() == [[9, 11, 12], []]
    assert unmatched == ["age=old", "likes=golf"]


def test_lift_matches_hand_arithmetic():
    clicks = Interactions.from_matrices(sparse.csr_array(np.float32([[1, 0], [1, 0], [1, 1]])))
    features = sparse.csr_array(np.float32([[1, 0], [1, 0], [0, 1]]))
    scorer = UserAttributes(Interactions(clicks.table, (3, 2), user_features=features)).fit(1)
    # Each feature has half of the clicks, so it expects 1.5 on item 0 and 0.5 on item 1.
    expected = np.log([[3 / 2.5, 1 / 1.5], [2 / 2.5, 2 / 1.5]])
    np.testing.assert_allclose(scorer.feature_vectors @ scorer.items.T, expected, atol=1e-6)


def test_table_users_without_events_get_their_own_lists(model):
    lists = model.recommend(["300", "301", "blank", "0"], k=3)
    sources = {"300": "attributes", "301": "attributes", "blank": "trending", "0": "user"}
    assert dict(zip(lists["user"], lists["source"], strict=True)) == sources
    assert [get_cities(lists)[user] for user in ("300", "301")] == [{"Oslo"}, {"Lima"}]
    assert model.recommend(k=1)["user"].nunique() == 300
    with pytest.raises(ns.InputError, match="history or attributes"):
        model.recommend(["absent"])


def test_request_attributes_give_the_list_of_the_same_row_in_the_table(model, ns4ar, run, tmp_path):
    expected, row = model.recommend(["302"], 3)["item"].tolist(), {"city": "Pune", "age": 50}
    frame = pd.DataFrame([{"user": "new"} | row])
    for attributes in (row, {"new": row}, frame):
        assert model.recommend(user_attributes=attributes, k=3)["item"].tolist() == expected
    assert model.recommend(["300"], 3, user_attributes=row)["item"].tolist() == expected
    frame.to_csv(tmp_path / "users.csv", index=False)
    output = ns4ar("recommend", f"--run={run}", f"--user_table={tmp_path / 'users.csv'}", "--k=3")
    assert [line.split(",")[2] for line in output.splitlines()[1:]] == expected


def test_attributes_also_count_with_a_history(model):
    def get_scores(**options):
        lists = model.recommend(histories=[["Oslo1"]], k=30, **options)
        assert set(lists["source"]) == {"history"}
        return lists.set_index("item")["score"]

    gains = get_scores(user_attributes={"city": "Lima"}) - get_scores()
    assert gains.filter(like="Lima").min() > 0 > gains.filter(like="Pune").max()
    # The history's label is 0, and it does not get the attributes of user 0.
    pd.testing.assert_series_equal(get_scores(), get_scores(user_attributes={}))


def test_service_takes_attributes_and_names_unknown_values(model, tmp_path):
    model.save(tmp_path)
    bodies = [
        {"a": {"city": "Lima", "age": 20.5}, "b": {"city": "Rome"}},
        {"town": "Lima"},
        "a.csv",
    ]
    with run_service(tmp_path) as service, open_connection(service.port) as connection:
        (_, content), (_, error), (path_status, _) = (
            send_request(connection, "/recommend", {"user_attributes": attributes, "k": 1})
            for attributes in bodies
        )
    assert [each["source"] for each in content["lists"]] == ["attributes", "trending"]
    assert content["lists"][0]["items"][0]["item"].startswith("Lima")
    assert content["unmatched"] == {"user_attributes": ["city=Rome"]}
    assert "column of the user table" in error["detail"]
    assert path_status == 422


def test_export_returns_the_same_lists(model, tmp_path):
    import tensorflow as tf

    users = ["0", "301", "blank", "absent"]
    model.export(tmp_path, k=3)
    exported, expected = (
        tf.saved_model.load(str(tmp_path)),
        model.recommend(users, 3, fallback=True),
    )
    actual = exported.signatures["users"](user=tf.constant(users))
    np.testing.assert_allclose(actual["scores"].numpy().ravel(), expected["score"], atol=1e-4)
    assert actual["source"].numpy().astype(str).tolist() == expected["source"][::3].tolist()
    np.testing.assert_allclose(exported(users[:3])["score"], expected["score"][:9], atol=1e-4)
    with pytest.raises(tf.errors.InvalidArgumentError, match="Unknown user"):
        exported(users)


def test_update_adds_and_changes_rows(model, clicks):
    model.update(clicks[:0], user_table=pd.DataFrame({"user": ["300", "new"], "city": "Pune"}))
    cities = get_cities(model.recommend(["300", "301", "new"], 3))
    assert cities == {"300": {"Pune"}, "301": {"Lima"}, "new": {"Pune"}}


def test_run_without_a_user_table_refuses_attributes(run_directory):
    with pytest.raises(ns.InputError, match="needs a run with a user table"):
        ns.Recommender.load(run_directory).recommend(user_attributes={"city": "Oslo"})


def test_table_that_matches_few_users_is_reported(users, clicks, caplog):
    def read_table(table):
        return read_inputs(clicks, Config.of({}), user_table=table)

    assert "it has 30 of the log's 300 users" in read_table(users[:30]).description
    assert "has only 30 of the log's 300 users" in caplog.text
    with pytest.raises(ns.InputError, match="has none of the log's 300 users"):
        read_table(users[300:])
    with pytest.raises(ns.InputError, match="No two rows of the user table share a value"):
        read_table(pd.DataFrame({"user": users["user"], "name": "n" + users["user"]}))


@pytest.mark.parametrize("flag", ["title_column", "item_table_id_column", "user_table_id_column"])
def test_a_flag_of_a_table_is_refused_without_that_table(ns4ar, log_file, tmp_path, flag):
    error = ns4ar("train", f"--data={log_file}", f"--out={tmp_path}", f"--{flag}=name", status=2)
    assert f"--{flag} has no effect without" in error
