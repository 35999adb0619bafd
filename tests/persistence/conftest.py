import os
import shutil
from contextlib import contextmanager

import pytest


@pytest.fixture
def record_snapshots(tmp_path_factory, monkeypatch):
    """Copies a directory before each rename or deletion: the states that a kill can leave."""

    @contextmanager
    def record(directory, has_links=True):
        snapshots, root = [], tmp_path_factory.mktemp("snapshots")

        def add_snapshot_before(operation):
            def call(*arguments, **options):
                snapshots.append(shutil.copytree(directory, root / str(len(snapshots))))
                return operation(*arguments, **options)

            return call

        def refuse_link(*_):
            raise PermissionError

        with monkeypatch.context() as patch:
            for name in ("rename", "replace", "unlink"):
                patch.setattr(os, name, add_snapshot_before(getattr(os, name)))
            patch.setattr(os, "link", os.link if has_links else refuse_link)
            yield snapshots

    return record
