import gc
import os

import pytest
from hypothesis import settings

# The workers of pytest-xdist use every core, so further threads would only spin.
if "PYTEST_XDIST_WORKER" in os.environ:
    for name in ("TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS", "OPENBLAS_NUM_THREADS"):
        os.environ.setdefault(name, "1")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")

# These run first, so that no worker is left with a slow file while the others are idle.
SLOW_FILES = [
    "test_contracts.py",
    "test_export.py",
    "test_training_processes.py",
    "test_tutorial.py",
    "test_real_data.py",
    "test_study.py",
    "test_docs.py",
    "test_training.py",
]


def pytest_collection_modifyitems(items):
    priorities = {name: index for index, name in enumerate(SLOW_FILES)}
    items.sort(key=lambda item: priorities.get(item.path.name, len(SLOW_FILES)))


@pytest.fixture(autouse=True)
def freeze_surviving_objects():
    """Keeps garbage collections from scanning the objects of TensorFlow and of earlier tests."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def temporary_cache_directory(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def log_file(tmp_path_factory):
    """A small simulated impression log with times."""
    import ns4ar_tf as ns

    path = tmp_path_factory.mktemp("log") / "log.csv"
    ns.simulate(users=300, items=200, clicks_per_user=15).to_frame().to_csv(path, index=False)
    return path


@pytest.fixture(scope="session")
def run(tmp_path_factory, log_file, temporary_cache_directory):
    """A finished run on that log. With 2 epochs, validation gives other signals a weight."""
    import ns4ar_tf as ns

    directory = tmp_path_factory.mktemp("run")
    assert (
        ns.Recommender(epochs=2, dim=16).fit(log_file, directory).metrics["blend"]["affinity"] > 0
    )
    return directory


@pytest.fixture
def ns4ar(capsys):
    """Runs the command in this process. Returns its output, or its error if `status` is not 0."""
    from ns4ar_tf.cli.main import main

    def run_command(*arguments, status=0):
        exit_status = main([str(argument) for argument in arguments])
        stdout, stderr = capsys.readouterr()
        assert exit_status == status, stderr
        return stderr if status else stdout

    return run_command
