"""The one migration that needs `data/`, which `migrations` cannot import."""

from ns4ar_tf.data.schema import LogSchema
from ns4ar_tf.data.settings import ReadSettings
from ns4ar_tf.persistence.run_config import RunConfig
from ns4ar_tf.serving.model import ServingModel


def restore_log_schema(config: RunConfig, model: ServingModel) -> LogSchema:
    """Return the log schema in a run's `config`. Up to 0.3.0 it is derived from `model`."""
    if stored_schema := config.get("log_schema"):
        return LogSchema.from_json(stored_schema)
    settings = {name: config[name] for name in ReadSettings.model_fields & config.keys()}
    return LogSchema.from_run(
        ReadSettings(**settings),
        model.users.ids,
        model.items.ids,
        model.queries.history.table.timestamps,
        model.has_impressions,
    )
