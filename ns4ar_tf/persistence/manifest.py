"""The hidden manifest of an output directory: which files were committed, and their digests."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Self

from ns4ar_tf.errors import InputError
from ns4ar_tf.persistence import migrations, storage

MANIFEST_FILE = ".ns4ar-files.json"
FORMAT = 2


@dataclass(frozen=True)
class Manifest:
    """Names are relative to the output directory.

    Args:
        digests: By name, the SHA-256 digests that a file of this package may have. There
            are none for a file that its signature identifies.
        removed: The names that the latest commit deletes.
        installed: The names that it then installs, in order.
    """

    digests: dict[str, list[str]] = field(default_factory=dict)
    removed: list[str] = field(default_factory=list)
    installed: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, directory: Path) -> Self:
        """Return the manifest in `directory`, or an empty one."""
        path = directory / MANIFEST_FILE
        if not path.is_file():
            return cls()
        content = storage.read_json(path)
        storage.check_version(path, content.get("format"), FORMAT)
        content = migrations.migrate_manifest(content)
        try:
            manifest = cls(content["digests"], content["removed"], content["installed"])
        except KeyError as error:
            raise InputError(f"{path} is damaged: it lacks {error}. Delete it.") from None
        for name in map(PurePath, manifest.removed + manifest.installed):
            if name.anchor or ".." in name.parts:
                raise InputError(f"{path} is damaged: {name} is outside its directory. Delete it.")
        return manifest

    def write(self, directory: Path) -> None:
        """Write this manifest into `directory`."""
        content = {"digests": self.digests, "removed": self.removed, "installed": self.installed}
        storage.write_json(directory / MANIFEST_FILE, {"format": FORMAT} | content)


def compute_digest(path: Path) -> str:
    """Return the SHA-256 digest of the file at `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
