import pytest


@pytest.fixture
def write(tmp_path):
    """Writes text or bytes to a scratch file and returns its path."""

    def write(content, name="log.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.fixture
def pairs():
    """A matrix's entries as "user item", in the ids of a data set or a split."""

    def pairs(owner, matrix):
        rows, columns = matrix.nonzero()
        ids = zip(owner.user_ids[rows], owner.item_ids[columns], strict=True)
        return {f"{user} {item}" for user, item in ids}

    return pairs


@pytest.fixture
def states(pairs):
    """The clicked pairs and the shown pairs of a data set."""

    def states(dataset):
        log = dataset.interactions()
        return pairs(dataset, log.clicks), pairs(dataset, log.shown)

    return states
