import json

import pytest

from ns4ar_tf.errors import InputError
from ns4ar_tf.persistence.run_config import load_config
from ns4ar_tf.runs.protocol import get_max_test_users
from ns4ar_tf.training.config import Config


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"learning_rat": 1}, "Did you mean 'learning_rate'"),
        ({"sampler": "recsn"}, "Did you mean 'recns'"),
        ({"sampler": "dns", "regions": 5}, "belongs to ns4ar"),
        ({"sampler": "no.such.Thing"}, "Cannot import"),
        ({"encoder": "json.JSONEncoder"}, "should be a subclass"),
        ({"epochs": 0}, "epochs=0 should be greater"),
        ({"learning_rate": "nan"}, "finite"),
        ({"queue_size": "many"}, "integer.*or should be 'all'"),
        ({"candidates": 2, "negatives": 3}, "as many candidates"),
        ({"regions": 5, "only_regions": "6"}, "between 1 and regions=5"),
        ({"loss": "mse"}, "Unknown loss"),
    ],
)
def test_invalid_settings_raise_a_specific_error(settings, message):
    with pytest.raises(InputError, match=message):
        Config.of(settings)


def test_given_settings_override_the_preset():
    values = Config.of({"preset": "paper", "candidates": "7"}).to_dict()
    assert (values["loss"], values["similarity"], values["candidates"]) == ("hinge", "paper", 7)
    assert Config.of(values).to_dict() == values


def test_a_file_can_be_reused_with_another_sampler(tmp_path):
    path = tmp_path / "settings.json"
    path.write_text(json.dumps(Config.of({"dim": 5, "regions": 7}).to_dict() | {"format": 1}))
    assert load_config({}, path).sampler.regions == 7
    assert load_config({"sampler": "DNS"}, path).encoder.dim == 5


@pytest.mark.parametrize("text", ['{"dimm": 5}', "[1]", "{", '{"format": 99}'])
def test_an_invalid_settings_file_raises(tmp_path, text):
    (tmp_path / "settings.json").write_text(text)
    with pytest.raises(InputError):
        load_config({}, tmp_path / "settings.json")


@pytest.mark.parametrize(
    ("given", "items", "users"),
    [(None, 900, 50_000), (None, 120_000, 25_000), (None, 10**7, 10_000), (7, 120_000, 7)],
)
def test_a_larger_catalogue_is_tested_on_fewer_users(given, items, users):
    assert get_max_test_users(given, items) == users
