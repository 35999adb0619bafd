"""The stored schema: round trips, sharing, memory mapping, and tolerance of renames."""

import mmap
import pickle
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import ns4ar_tf as ns
from ns4ar_tf.data import ReadSettings
from ns4ar_tf.data.attributes import AttributeTable
from ns4ar_tf.persistence import archives, codec, schema
from ns4ar_tf.persistence.codec import Field, RecordType

FIXTURES = Path(__file__).parents[1] / "formats" / "3"


@dataclass
class Box:
    content: Any = None


@dataclass
class RenamedBox:
    payload: Any
    scale: float


SCHEMA = {"box": RecordType(Box, value="content")}


def round_trip(path, value, read_schema=SCHEMA, write_schema=SCHEMA):
    archives.write_archive(path, 1, codec.encode({"root": value}, write_schema))
    content = archives.read_archive(path, 1, memory_map=True)[1]
    return codec.decode(content, "root", read_schema, path)


def is_mapped(array):
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, memoryview) and isinstance(array.obj, mmap.mmap)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "archive.npz"


@pytest.mark.parametrize(
    "array",
    [
        np.arange(6, dtype=np.float32).reshape(2, 3),
        np.arange(6).reshape(2, 3).T,
        np.arange(12).reshape(3, 4)[:, :-1],
        np.zeros((0, 3)),
        np.array([np.nan, 1]),
        np.array(7),
    ],
)
def test_array_is_mapped_and_aligned(path, array):
    actual = round_trip(path, [np.arange(3, dtype=np.uint8), Box(array)])[1].content
    np.testing.assert_array_equal(actual, array, strict=True)
    assert is_mapped(actual) and (actual.ctypes.data % 64 == 0 or not actual.size)
    with np.load(path) as archive:
        np.testing.assert_array_equal(archive["1_value"], array)


def test_writing_to_a_mapped_array_leaves_the_file_unchanged(path):
    array = round_trip(path, np.zeros(3))
    array[:] = 1
    assert archives.read_archive(path, 1)[1]["0_root"].tolist() == [0, 0, 0]


def test_users_text_is_never_interpreted(path):
    ids = ["", "a\0b", "γ\n", "\udcff", "007"]
    actual = round_trip(path, {codec.KIND: "box", "ids": np.array(ids, object)})
    assert actual[codec.KIND] == "box" and actual["ids"].tolist() == ids


def test_equal_arrays_are_stored_once_and_shared(path):
    matrix = sparse.csr_array(np.eye(2))
    ids = np.array(["a", "b"], object)
    actual = round_trip(path, [matrix, matrix.copy(), 2 * matrix, ids, ids.copy()])
    assert actual[0] is actual[1] and actual[3] is actual[4]
    assert actual[2].toarray().tolist() == [[2, 0], [0, 2]]
    assert not np.shares_memory(actual[0].indices, actual[2].indices)  # SciPy sorts in place
    with np.load(path) as archive:
        assert len(archive.files) == 1 + 2 * 3 + 1  # the header, two matrices and the ids


def test_renamed_class_and_new_field_read_an_existing_file(path):
    new_schema = {"box": RecordType(RenamedBox, value="payload", scale=Field("scale", 2.0))}
    assert round_trip(path, Box(5), new_schema) == RenamedBox(5, 2.0)
    assert round_trip(path, RenamedBox(5, None), new_schema, new_schema) == RenamedBox(5, None)


def test_default_is_omitted_and_an_unknown_field_asks_for_an_upgrade(path):
    new_schema = {"box": RecordType(RenamedBox, value="payload", scale=Field("scale", 2.0))}
    assert round_trip(path, RenamedBox(5, 2.0), SCHEMA, new_schema) == Box(5)
    for older_schema in (SCHEMA, {}):
        with pytest.raises(ns.InputError, match=r"archive\.npz .* Upgrade"):
            round_trip(path, RenamedBox(5, 3.0), older_schema, new_schema)


def test_field_that_the_schema_lacks_is_not_dropped_silently():
    with pytest.raises(TypeError, match="scale"):
        RecordType(RenamedBox, value="payload")


def test_attribute_table_keeps_its_entity_and_schema(path):
    frame = pd.DataFrame({"user": ["7"], "caption": ["Ann"]})
    table = AttributeTable.read(frame, ReadSettings(), "user")
    actual = round_trip(path, table, schema.SCHEMA, schema.SCHEMA)
    assert (actual.entity, actual.schema.columns) == ("user", ("user", "caption"))
    assert actual.columns["caption"].tolist() == ["Ann"]


@pytest.mark.parametrize("name", ["item_table", "repeats", "noserve"])
def test_saved_run_returns_the_same_lists(name, tmp_path):
    original = ns.Recommender.load(FIXTURES / name / "run")
    original.save(tmp_path)
    loaded = ns.Recommender.load(tmp_path)
    pd.testing.assert_frame_equal(loaded.recommend(k=3), original.recommend(k=3))
    assert loaded.evaluate() == original.evaluate() and loaded.metrics == original.metrics


def test_loaded_run_is_mapped_and_outlives_its_directory(tmp_path):
    ns.Recommender.load(FIXTURES / "finished").save(tmp_path / "run")
    model = ns.Recommender.load(tmp_path / "run")
    assert is_mapped(model.serving_model.pipeline.retriever.embeddings.items)
    assert is_mapped(model.serving_model.queries.history.table.items)

    ns.Recommender.load(FIXTURES / "repeats" / "run").save(tmp_path / "run", overwrite=True)
    shutil.rmtree(tmp_path / "run")
    expected = pd.read_csv(FIXTURES / "recommended.csv")
    for copy in (model, pickle.loads(pickle.dumps(model))):
        pd.testing.assert_frame_equal(copy.recommend(k=3), expected, check_dtype=False, atol=1e-4)
        assert copy.evaluate()["test"] == pytest.approx(model.metrics["test"])
