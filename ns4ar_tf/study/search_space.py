"""The hyperparameters that a search covers."""

from ns4ar_tf.settings import Space
from ns4ar_tf.training.config import Config

MAX_SAMPLER_PARAMETERS = 2  # searched per sampler in a comparison, so that budgets are comparable


def get_search_space(config: Config) -> Space:
    """Every hyperparameter that the components of `config` declare, with its range."""
    training, loss, encoder = config.training.space(), config.loss.space(), config.encoder.space()
    return training | loss | encoder | config.sampler.space()


def select_tuning_parameters(config: Config) -> list[str]:
    """Names of the hyperparameters that `tune` searches: all that `config` does not fix."""
    return sorted(get_search_space(config).keys() - config.given)


def select_comparison_parameters(config: Config) -> list[str]:
    """As `select_tuning_parameters`, with at most `MAX_SAMPLER_PARAMETERS` of the sampler's."""
    sampler_parameters = [name for name in config.sampler.space() if name not in config.given]
    excluded = sampler_parameters[MAX_SAMPLER_PARAMETERS:]
    return [name for name in select_tuning_parameters(config) if name not in excluded]
