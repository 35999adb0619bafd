"""The graph model as a signal: the run's encoder, trained with its sampler and loss."""

import math
import time
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ns4ar_tf.data.splitters.split import Split
from ns4ar_tf.evaluation.candidates import MAJOR_GAIN, PipelineValidation
from ns4ar_tf.ranking.weighted_sum import WeightedSumScorer
from ns4ar_tf.scorers.base import Scorer
from ns4ar_tf.scorers.fold_in import add_fold_in
from ns4ar_tf.signals import ALL, EMBEDDINGS
from ns4ar_tf.signals.trainable.base import TrainableSignal, TrainedSignal
from ns4ar_tf.signals.trainable.warm_start import WarmStartState
from ns4ar_tf.training.presets import (
    limit_preset_for_sequences,
    search_presets,
    select_initial_preset,
)
from ns4ar_tf.training.validation import GAIN_KEY, SCORE_KEY, Validation

if TYPE_CHECKING:
    from ns4ar_tf.training.trainer import TrainingResult

# A trial is pruned below this fraction of the best trial's score, at epoch 2 and from epoch 3 on.
_PRUNING_THRESHOLDS = (0.97, 0.99)


class GraphSignal(TrainableSignal):
    """Gives two scorers: the embeddings, and as popularity the item bias that the loss implies."""

    def fit(self, split: Split, pipeline: PipelineValidation | None = None) -> TrainedSignal:
        best, preset, trials = self._search_presets(split, pipeline)
        self.stopwatch.add(best.seconds)
        if len(trials) > 1:
            total_seconds = sum(trial["seconds"] for trial in trials)
            self.stopwatch.add({"search": total_seconds - sum(best.seconds.values())})
        settings = self.config.replace_values(preset).to_dict()
        report = {
            "chosen": {name: settings[name] for name in sorted(preset)},
            "tried": trials,
            "epochs": len(best.history),
            "best_epoch": best.best_epoch,
            "steps": best.steps,
            "batch_size": best.batch_size,
            "history": best.history,
        }
        state = WarmStartState.from_weights(best.weights, best.best_epoch)
        return TrainedSignal(self._make_scorers(best), state, preset, report)

    def partial_fit(
        self, state: WarmStartState, epoch_fraction: float | None, stage: str, label: str
    ) -> TrainedSignal:
        epochs, weights = state.epochs, None
        if epoch_fraction is not None:
            epochs = state.get_epoch_count(epoch_fraction)
            weights = state.resize_embeddings([self.data.n_users, self.data.n_items])
        result = self._train(
            self.config, stage, self.options, epochs=epochs, start_from=weights, label=label
        )
        self.stopwatch.add(result.seconds)
        return TrainedSignal(self._make_scorers(result), replace(state, weights=result.weights))

    def _should_continue_search(self, best: TrainingResult) -> bool:
        """Whether the pipeline relies on the model, and there is time for another trial."""
        has_time = time.monotonic() + sum(best.seconds.values()) < self.options.stop_time
        gain = best.history[best.best_epoch - 1].get(GAIN_KEY, math.inf)
        return has_time and gain >= MAJOR_GAIN

    def _make_scorers(self, result: TrainingResult) -> dict[str, Scorer]:
        scorer = WeightedSumScorer.from_embeddings(result.user_vectors, result.item_vectors)
        with self.stopwatch.measure_time("evaluate"):
            return scorer.signals | {EMBEDDINGS: add_fold_in(scorer.embeddings, self.data)}

    def _search_presets(
        self, split: Split, pipeline: PipelineValidation | None
    ) -> tuple[TrainingResult, dict[str, Any], list[dict[str, Any]]]:
        """The training with the best validation score, its preset, and a record of each trial."""
        run, presets = self.config.run, self.config.presets
        has_sequence_signals = split.is_chronological and run.blend and ALL in run.signals
        if has_sequence_signals:
            presets = tuple(map(limit_preset_for_sequences, presets))
        is_search = run.search and "temperature" in self.config.unresolved
        trials: list[dict[str, Any]] = []
        best: TrainingResult | None = None

        def should_prune(scores: list[float]) -> bool:
            if best is None or len(scores) < 2:
                return False
            best_scores = [entry[SCORE_KEY] for entry in best.history[: len(scores)]]
            return max(scores) < _PRUNING_THRESHOLDS[len(scores) > 2] * max(best_scores)

        validation = replace(
            Validation.from_split(split, self.config.training, pipeline), should_prune=should_prune
        )

        def run_trial(index: int) -> float:
            nonlocal best
            if best and not self._should_continue_search(best):
                return -math.inf
            preset = presets[index]
            stage = f"train-{len(trials) + 1}" if trials else "train"
            suffix = f" at temperature {preset['temperature']}" if is_search else ""
            config = self.config.replace_values(preset)
            result = self._train(
                config, stage, self.options, validation=validation, label=f"Graph model{suffix}"
            )
            score, seconds = result.best_score, sum(result.seconds.values())
            trials.append({"stage": stage, **preset, "score": score, "seconds": seconds})
            if best is None or score > best.best_score:
                best = result
            return score

        index = select_initial_preset(self.data, has_sequence_signals)
        if is_search:
            index = search_presets(index, run_trial)
        else:
            run_trial(index)
        assert best is not None
        return best, presets[index], trials
