"""The settings of each sampler, in a separate module so that `--help` imports no TensorFlow."""

from typing import Any

import pydantic

from ns4ar_tf.regions.settings import RegionSettings
from ns4ar_tf.settings import Range, Settings, Space, setting

_NEGATIVE_SPACE: Space = {"negatives": Range(1, 48, log=True)}  # the range of `candidates`


def _make_candidates_field(default: int) -> Any:
    return setting(default, "M: candidates drawn for each click.", ge=1, le=4096)


def _make_negatives_field(default: int) -> Any:
    return setting(default, "k: negatives kept for each click.", ge=1, le=4096)


def _make_warmup_field(default: int) -> Any:
    return setting(default, "Epochs until SRNS's or DENS's alpha reaches its final value.", ge=1)


def _make_candidate_space(negatives: int = 1) -> Space:
    return {"candidates": Range(negatives + 1, max(48, 2 * negatives), log=True)}


class SamplerSettings(Settings):
    negatives: int = _make_negatives_field(1)

    @pydantic.model_validator(mode="after")
    def _validate_candidate_count(self) -> SamplerSettings:
        if getattr(self, "candidates", self.negatives) < self.negatives:
            raise ValueError(f"negatives={self.negatives} needs at least as many candidates.")
        return self


class UniformSettings(SamplerSettings):
    pool: int = setting(
        1024,
        "Negatives that each user is scored against in a step. 0 draws them for each click: the "
        "default with other losses than softmax.",
        ge=0,
        le=16_384,
    )

    def space(self) -> Space:
        # Never a larger pool than the samplers that it is compared with.
        if self.pool:
            return {"pool": Range(max(1, self.pool // 16), self.pool, log=True)}
        return _NEGATIVE_SPACE


class PopularitySettings(UniformSettings):
    popularity_power: float = setting(
        0.75, "Items are drawn in proportion to clicks to this power.", ge=-2, le=2
    )

    def space(self) -> Space:
        return {"popularity_power": Range(0.0, 1.0)} | ({} if self.pool else _NEGATIVE_SPACE)


class DNSSettings(SamplerSettings):
    candidates: int = _make_candidates_field(20)

    def space(self) -> Space:
        return _make_candidate_space(self.negatives)


class DNSMNSettings(DNSSettings):
    candidates: int = _make_candidates_field(32)
    hardest: int = setting(4, "The highest-scoring candidates that a negative is drawn from.", ge=1)

    def space(self) -> Space:
        return super().space() | {"hardest": Range(1, 16, log=True)}


class NS4ARSettings(RegionSettings, PopularitySettings):
    candidates: int = _make_candidates_field(16)
    region_share: float | None = setting(
        None,
        "The share of the pool that is drawn from the user's own queue, up to 256 items. By "
        "default at most half, and 32 items. With 0, the regions only reweight a shared pool.",
        ge=0,
        lt=1,
    )
    core_share: float = setting(
        0,
        "The share of the candidates, or of the draws from the queue, that comes from the core "
        "set; 0.1 with other losses than softmax.",
        ge=0,
        le=1,
    )
    shown_weight: float = setting(0, "The shown item's share of each negative.", ge=0, le=1)
    weak_positives: int = setting(4, "Items drawn from the positive set for each click.", ge=1)
    weak_weight: float = setting(
        0, "The total weight of those weak positives; the click's is 1.", ge=0
    )

    def space(self) -> Space:
        rank_space: Space = {"half_rank": Range(2.0, 1000.0, log=True)}
        weight_space = rank_space if self.region_weight == "rank" else {}
        power_space: Space = {"similarity_power": [0.0, 0.25, 0.5]}
        queue_space = power_space if self.similarity == "normalized" else {}
        if self.pool:
            # Popularity's parameters come first, so that both samplers' trials draw equal values.
            # A comparison searches only the first few parameters, so the order is by importance.
            return (
                super().space()
                | weight_space
                | queue_space
                | {"regions": Range(10, 1000, log=True)}
            )
        return {
            "regions": Range(1, 1000, log=True),
            **weight_space,
            "core_share": [0.0, 0.1, 0.3, 0.5],
            **_make_candidate_space(self.negatives),
        }


class MCNSSettings(Settings):
    chain_steps: int = setting(10, "Metropolis-Hastings steps for each negative.", ge=1, le=100)
    target_power: float = setting(0.75, "α in the target σ(score)^α.", gt=0)
    search_size: int = setting(100, "Items in a state's depth-first neighbourhood.", ge=1, le=1000)

    def space(self) -> Space:
        return {"target_power": Range(0.25, 2.0, log=True), "search_size": [10, 100]}


class SRNSSettings(Settings):
    memory: int = setting(8, "S1: negatives remembered for each user.", ge=1, le=1024)
    candidates: int = _make_candidates_field(64)
    variance_weight: float = setting(5, "α: the weight of a score's standard deviation.", ge=0)
    warmup_epochs: int = _make_warmup_field(4)  # early stopping can end training at epoch 5
    memory_temperature: float = setting(10, "τ: memory is kept ∝ exp(score / τ).", gt=0)

    def space(self) -> Space:
        return {"memory": Range(2, 16, log=True), "variance_weight": Range(0.0, 20.0)}


class SimNSSettings(Settings):
    candidates: int = _make_candidates_field(30)
    generator_dim: int = setting(32, "Dimension of the generator's embeddings.", ge=1, le=4096)
    exposure_weight: float = setting(2.5, "α: the reward for resembling shown items.", ge=0)
    kernel_share: float = setting(0.75, "β: the kernel term's share of that.", ge=0, le=1)

    def space(self) -> Space:
        return {"exposure_weight": Range(0.0, 3.0), "kernel_share": Range(0.0, 1.0)}


class RecNSSettings(SamplerSettings):
    candidates: int = _make_candidates_field(20)
    negatives: int = _make_negatives_field(15)

    def space(self) -> Space:
        return {"negatives": Range(1, self.candidates, log=True)}


class MixGCFSettings(Settings):
    candidates: int = _make_candidates_field(32)

    def space(self) -> Space:
        return _make_candidate_space()


class DENSSettings(Settings):
    candidates: int = _make_candidates_field(32)
    gate_weight: float = setting(0.5, "γ: the weight of the loss that trains the gates.", ge=0)
    warmup_epochs: int = _make_warmup_field(100)  # at alpha = 1, DENS selects only easy negatives

    def space(self) -> Space:
        return _make_candidate_space() | {"gate_weight": Range(0.0, 1.0)}


class AHNSSettings(SamplerSettings):
    candidates: int = _make_candidates_field(32)
    hardness_offset: float = setting(1, "α in the target score β / (positive score + α).")
    hardness_scale: float = setting(3, "β in that target score.", gt=0)

    def space(self) -> Space:
        return _make_candidate_space(self.negatives) | {
            "hardness_scale": Range(0.1, 20.0, log=True)
        }
