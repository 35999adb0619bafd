import ast
from pathlib import Path

import ns4ar_tf

PACKAGE = Path(ns4ar_tf.__file__).parent
# A module belongs to the longest of these prefixes that it has, and imports only earlier ones.
LAYERS = [
    *["errors", "settings", "plugins", "utils", "sparse_rows", "backend"],
    *["persistence.storage", "persistence.archives", "persistence.codec"],
    *["persistence.migrations", "persistence.checkpoints"],
    *["persistence.manifest", "persistence.ownership", "persistence.outputs"],
    *["connectors", "data", "regions", "encoders", "samplers", "losses"],
    *["scorers", "signals", "ranking", "evaluation", "training", "signals.trainable"],
    *["related", "serving"],
    *["runs.ensemble", "persistence", "runs", "recommender", "study", "testing", "cli", "__main__"],
]


def get_layer_index(module):
    prefixes = [layer for layer in LAYERS if f"{module}.".startswith(f"{layer}.")]
    return LAYERS.index(max(prefixes, key=len))


def test_imports_point_one_way():
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        module = ".".join(path.relative_to(PACKAGE).with_suffix("").parts)
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("ns4ar_tf"):
                for alias in node.names:
                    imported = f"{node.module}.{alias.name}".removeprefix("ns4ar_tf.")
                    assert get_layer_index(imported) <= get_layer_index(module), (module, imported)
