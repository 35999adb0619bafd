"""Settings of the similarity, the queues and the regions."""

from typing import Annotated, Any, Literal

import pydantic

from ns4ar_tf.settings import Settings, setting


class SimilaritySettings(Settings):
    similarity: Literal["normalized", "paper", "adasim"] = setting(
        "normalized", "The item-to-item weight that orders a queue."
    )
    similarity_power: float = setting(
        0.25, "'normalized' divides by the similar item's clicks to this power.", ge=0, le=1
    )
    neighbours: int = setting(
        500, "Similar items kept per item, up to 40 million for the whole catalogue.", ge=1
    )
    hub_cap: int = setting(
        2000, "Neighbours of a hub that form pairs or are searched. Exact below it.", ge=2
    )
    adasim_decay: float = setting(0.6, "AdaSim's C.", gt=0, le=1)
    adasim_direct_share: float = setting(0.7, "AdaSim's α: the Adamic-Adar term.", gt=0, le=1)
    adasim_iterations: int = setting(3, "Rounds of AdaSim's recursion.", ge=1, le=20)


class QueueSettings(SimilaritySettings):
    queue_size: Annotated[int, pydantic.Field(ge=1)] | Literal["all"] = setting(
        2000, "Nearest items kept per user; 'all' is for small data only."
    )
    region_engine: Literal["sparse", "networkx"] = setting(
        "sparse", "'networkx' is the slow reference; 'sparse' gives the same queues."
    )

    def get_queue_width(self, n_items: int) -> int:
        """Return the maximum queue length for a catalogue of `n_items`."""
        return n_items if self.queue_size == "all" else min(self.queue_size, n_items)


class RegionSettings(QueueSettings):
    regions: int = setting(100, "The paper's n: equal parts of each queue.", ge=1, le=10_000)
    region_weight: Literal["rank", "affinity", "none"] = setting(
        "rank", "How a region's weight w is set. 'affinity' is the paper's."
    )
    half_rank: float = setting(100, "The rank at which 'rank' halves the negative weight.", gt=0)
    selection: Literal["stagewise", "backward", "none", "selected_as_core"] = setting(
        "stagewise", "The subset selection that keeps click-rich regions out of the core set."
    )
    richness: float = setting(
        3, "How many times richer in hidden clicks a selected region must be.", ge=1
    )
    core_fraction: float = setting(0.05, "The core set's share of the catalogue.", gt=0, le=1)
    only_regions: tuple[int, ...] = setting(
        (), "Draw negatives from these regions alone, counted from 1, as in 4+5."
    )

    @pydantic.field_validator("only_regions", mode="before")
    @classmethod
    def _parse_region_list(cls, value: Any) -> Any:
        if isinstance(value, int | str):
            return str(value).replace("+", " ").replace(",", " ").split()
        return value

    @pydantic.model_validator(mode="after")
    def _validate_only_regions(self) -> RegionSettings:
        if any(not 1 <= region <= self.regions for region in self.only_regions):
            raise ValueError(f"only_regions must lie between 1 and regions={self.regions}.")
        return self
