"""Shows one user's regions as a text table and as a plot."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ns4ar_tf.data.dataset import Dataset
from ns4ar_tf.data.ids import normalize_id
from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.data.table import TRAIN
from ns4ar_tf.errors import InputError
from ns4ar_tf.persistence import outputs, ownership
from ns4ar_tf.regions.build import build_user_regions
from ns4ar_tf.regions.regions import Regions
from ns4ar_tf.regions.settings import RegionSettings

_MAX_PLOTTED_ITEMS, _MAX_PLOTTED_CLICKS = 36, 12
_FORMATS_WITH_METADATA = ("png", "svg", "pdf", "ps", "eps")
_ROLE_COLOURS = {"selected": "#2a9d8f", "core negative": "#e76f51", "other": "#b8bec6"}


@dataclass(frozen=True, eq=False)
class UserRegionView:
    dataset: Dataset
    data: Interactions
    user: int
    regions: Regions

    @classmethod
    def from_dataset(
        cls, dataset: Dataset, user_id: Any, settings: RegionSettings
    ) -> UserRegionView:
        """Build one user's regions from all interactions, or from a pre-split training set.

        Args:
            dataset: The loaded dataset.
            user_id: The user's id in the data.
            settings: The similarity, queue and region settings.
        """
        matches = np.flatnonzero(dataset.user_ids == normalize_id(user_id))
        if not len(matches):
            raise InputError(f"Unknown user {user_id!r}; ids look like {dataset.user_ids[0]!r}.")
        data = replace(dataset.interactions(), max_partition=TRAIN)
        user = int(matches[0])
        return cls(dataset, data, user, build_user_regions(data, settings, user))

    def _get_role(self, region: int) -> str:
        if self.regions.core_sizes[0, region]:
            return "core negative"
        return "selected" if self.regions.selected[region] else "other"

    def describe(self) -> str:
        """Return a text table with a row for each non-empty region."""
        regions, item_ids = self.regions, self.dataset.item_ids
        queue = regions.get_queue(self.user)
        click_count, shown_count = self.data.activity[self.user], self.data.shown[[self.user]].nnz
        distant_count = len(item_ids) - click_count - len(queue)
        lines = [
            f"User {self.dataset.user_ids[self.user]}: {click_count:,} clicks, "
            f"{shown_count:,} shown and not clicked, {len(queue):,} items in the queue, "
            f"{distant_count:,} distant",
            f"region       ranks  positive w²  negative 1−w²  hidden clicks  {'role':<15}items",
        ]
        for region in np.flatnonzero(np.diff(regions.bounds[0])).tolist():
            start, stop = regions.bounds[0, region : region + 2]
            positive = regions.weights[0, region] ** 2
            lines.append(
                f"{region + 1:>6}{f'{start + 1}-{stop}':>12}{positive:13.3f}{1 - positive:15.3f}"
                f"{regions.held_out_click_rates[region]:15.3%}  {self._get_role(region):<15}"
                + ", ".join(item_ids[queue[start:stop][:3]])
            )
        return "\n".join(lines)

    def save_plot(self, path: str | Path) -> None:
        """Plot the neighbourhood and the region weights to `path`; its suffix sets the format."""
        from matplotlib.figure import Figure
        from matplotlib.patches import Patch

        figure = Figure(figsize=(12, 5), layout="constrained")
        file_format = Path(path).suffix[1:].lower()
        if file_format not in figure.canvas.get_supported_filetypes():
            raise InputError(f"--plot={path} should end in .png, .svg or .pdf.")
        graph_axes, weight_axes = figure.subplots(1, 2)
        self._plot_graph(graph_axes)
        indices = np.arange(self.regions.n_regions)
        colours = [_ROLE_COLOURS[self._get_role(region)] for region in indices.tolist()]
        is_non_empty = np.diff(self.regions.bounds[0]) > 0
        weight_axes.bar(
            indices + 1, self.regions.negative_weights[0] * is_non_empty, 1, color=colours
        )
        weight_axes.set(
            xlabel="region, nearest first", ylabel="negative weight 1 − w²", ylim=(0, 1)
        )
        weight_axes.set_title("The weight of each region")
        patches = [Patch(color=colour, label=role) for role, colour in _ROLE_COLOURS.items()]
        figure.legend(handles=patches, loc="outside lower center", ncols=3, frameon=False)
        figure.suptitle(f"Regions of user {self.dataset.user_ids[self.user]}", parse_math=False)
        metadata = (
            {"Creator": ownership.PLOT_MARK} if file_format in _FORMATS_WITH_METADATA else None
        )
        with outputs.replace_output_file(
            path, self.dataset.files, ownership.is_plot_file
        ) as temporary_path:
            figure.savefig(temporary_path, format=file_format, dpi=110, metadata=metadata)

    def _plot_graph(self, axes: Any) -> None:
        """Plot a sample of the queue, each item with one path from the user."""
        import networkx as nx

        queue = self.regions.get_queue(self.user)
        clicked_items = self.data.clicks[[self.user]].indices[:_MAX_PLOTTED_CLICKS]
        ranks = np.unique(np.geomspace(1, max(len(queue), 1), _MAX_PLOTTED_ITEMS).astype(int)) - 1
        items = queue[ranks[: len(queue)]]
        regions = self.regions.locate(np.array([self.user]), items[None])[0][0]
        graph = nx.Graph()
        graph.add_node("user", hop=0, colour="#264653")
        for clicked_item in clicked_items:
            graph.add_node(("click", clicked_item), hop=1, colour="#264653")
            graph.add_edge("user", ("click", clicked_item))
        for item, region in zip(items, regions, strict=True):
            graph.add_node(("item", item), hop=3, colour=_ROLE_COLOURS[self._get_role(region)])
            item_users = self.data.clickers[[item]].indices
            shared_clicks = self.data.clicks[item_users][:, clicked_items].tocoo()
            if shared_clicks.nnz:
                user_node = ("other", item_users[shared_clicks.row[0]])
                graph.add_node(user_node, hop=2, colour="#e9c46a")
                click_node = ("click", clicked_items[shared_clicks.col[0]])
                nx.add_path(graph, [click_node, user_node, ("item", item)])
        layers = [[node for node, hop in graph.nodes("hop") if hop == x] for x in range(4)]
        positions = {
            node: (x, -(index + 0.5) / len(layer))
            for x, layer in enumerate(layers)
            for index, node in enumerate(layer)
        }
        colours = [colour for _, colour in graph.nodes("colour")]
        nx.draw_networkx_edges(graph, positions, ax=axes, edge_color="#d5d9de")
        nx.draw_networkx_nodes(graph, positions, ax=axes, node_color=colours, node_size=50)
        axes.set_xticks(range(4), ["user", "clicks", "other users", "queue, nearest on top"])
        axes.tick_params(labelbottom=True)
        axes.set(title="A sample of the neighbourhood", frame_on=False)
