import sys
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ns4ar_tf as ns
from ns4ar_tf.errors import InputError
from ns4ar_tf.utils.urls import Url, conceal_credentials


@given(st.text(st.characters(codec="utf-8"), min_size=1))
def test_only_the_driver_gets_a_password(password):
    encoded = quote(password, safe="")
    for template, expected in {
        "postgresql://ann:{}@db:5432/shop?table=a": "postgresql://ann:***@db:5432/shop?table=a",
        "postgresql://db/shop?sslpassword={}": "postgresql://db/shop?sslpassword=***",
        "s3://KEY:{}@bucket/a@b c.csv": "s3://***:***@bucket/a@b c.csv",
    }.items():
        text = template.format(encoded)
        assert conceal_credentials(text) == expected
        assert Url.parse(expected).reveal_credentials() == text


def test_a_mask_from_another_process_leaves_the_password_to_the_environment():
    url = Url.parse("postgresql://bob:***@db/other?password=***&sslmode=require")
    assert url.reveal_credentials() == "postgresql://bob@db/other?sslmode=require"


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["inspect", "--data=postgresql://ann:sec/ret@127.0.0.1/shop?table=a"], "Percent-encode"),
        (["inspect", "--data=postgresql://ann:12/secret@127.0.0.1/shop?table=a"], "Percent-encode"),
        (["inspect", "--data=postgresql://127.0.0.1/shop?password=a&secret"], "Percent-encode"),
        (["inspect", "--data=s3://key:sec/ret@bucket/log.csv"], "Percent-encode"),
        (["inspect", "--data=mysql://ann:secret@127.0.0.1/shop"], "mysql:// URLs are not"),
        (["inspect", "--data=host=127.0.0.1 password=secret"], "password=***"),
        (["inspect", "postgresql://ann:secret@127.0.0.1/shop"], "Unexpected"),
        (["inspect", "--data=postgresql://ann:secret@127.0.0.1/shop"], "needs exactly one of"),
        (["inspect", "--data=sqlite:///a.db?table=a", "--query=SELECT 1"], "needs exactly one of"),
        (["inspect", "--data=sqlite:///a.db?table=a"], "There is no SQLite file a.db"),
        (["inspect", "--data=log.csv", "--query=SELECT 1"], "--query needs"),
        (["train", "--data=simulated", "--out=s3://key:secret@bucket/run"], "a local path"),
        (["recommend", "--run=run", "--out=sqlite:///a.db"], "should name the table"),
    ],
)
def test_a_misused_url_is_refused_without_its_password(
    ns4ar, tmp_path, monkeypatch, arguments, expected
):
    monkeypatch.chdir(tmp_path)
    message = ns4ar(*arguments, status=2)
    assert expected in message
    assert not any(text in message for text in ("secret", ":sec", "ret@"))
    assert not list(tmp_path.iterdir())


def test_a_missing_driver_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "adbc_driver_sqlite", None)
    with pytest.raises(InputError, match=r"\[databases\]"):
        ns.load("sqlite:///shop.db?table=events")
