"""Finds a component by its name or import path, without importing the built-in ones."""

import pkgutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ns4ar_tf.errors import InputError, make_unknown_name_error
from ns4ar_tf.settings import Settings

_active_flags: set[tuple[str, str]] = set()  # (flag, value) pairs, while a command runs
_added_paths: list[str] = []  # the working directory, while this module has it on `sys.path`


@contextmanager
def allow_local_imports(flags: Iterable[tuple[str, str]]) -> Iterator[None]:
    """Lets the classes that `flags` name, and no others, come from the working directory.

    A settings file may come from anyone, so naming a class there must not import a local file.
    """
    _active_flags.update(flags)
    try:
        yield
    finally:
        _active_flags.clear()
        _remove_working_directory()


def _add_working_directory() -> None:
    # It stays for the class's own later imports and for worker processes. Last, it shadows nothing.
    if (directory := str(Path.cwd())) not in sys.path:
        sys.path.append(directory)
        _added_paths.append(directory)


def _remove_working_directory() -> None:
    while _added_paths:
        sys.path.remove(_added_paths.pop())


def _import_class(kind: str, name: str) -> Any:
    is_named_by_flag = bool(_active_flags & {(kind, name), (f"{kind}s", name)})
    was_added = bool(_added_paths)
    if is_named_by_flag:
        _add_working_directory()
    else:
        _remove_working_directory()
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        hint = " A class in the working directory must be named by a flag too, or on PYTHONPATH."
        hint = hint if _active_flags and not is_named_by_flag else ""
        raise InputError(f"Cannot import the {kind} {name!r}: {error}.{hint}") from None
    finally:
        if was_added:
            _add_working_directory()


@dataclass(frozen=True)
class Registry:
    """The components of one `kind`, such as the samplers."""

    kind: str
    base: str | tuple[str, ...]  # the import path of each allowed base class
    built_in: dict[str, tuple[str, type[Settings]]]  # name: (import path, settings)
    # Classes that were passed as objects: one from a notebook has no working import path.
    _passed_classes: dict[str, type] = field(default_factory=dict)

    def get_name(self, plugin: Any) -> str:
        """The name to store for `plugin`: a built-in name, an import path or a class."""
        if isinstance(plugin, type):
            name = f"{plugin.__module__}.{plugin.__qualname__}"
            self._passed_classes[name] = plugin
            return name
        name = str(plugin).strip()
        return name.lower() if name.lower() in self.built_in else name

    def get_settings_class(self, name: str) -> type[Settings]:
        """The settings of `name`. A built-in component's need no import."""
        return self.built_in[name][1] if name in self.built_in else self.load(name).Settings

    def load(self, name: str) -> Any:
        """The class called `name`."""
        if name in self.built_in:
            return pkgutil.resolve_name(self.built_in[name][0])
        if "." not in name and ":" not in name:
            raise make_unknown_name_error(self.kind, name, self.built_in)
        plugin_class = self._passed_classes.get(name) or _import_class(self.kind, name)
        paths = (self.base,) if isinstance(self.base, str) else self.base
        bases = tuple(map(pkgutil.resolve_name, paths))
        if not (isinstance(plugin_class, type) and issubclass(plugin_class, bases)):
            expected = " or ".join(paths)
            raise InputError(f"The {self.kind} {name!r} should be a subclass of {expected}.")
        return plugin_class
