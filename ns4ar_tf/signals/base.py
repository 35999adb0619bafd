"""The base of every signal that needs no gradient descent."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.scorers.base import Scorer

type Options = dict[str, Any]


class Signal:
    """One term of the score. A subclass overrides `fit`, and may override the rest.

    Args:
        data: The training data: clicks, items shown and, where the log has them, `events`.
    """

    # Keywords of `fit`, each with the values that validation chooses among, the default first.
    choices: Mapping[str, Sequence[Any]] = {}

    def __init__(self, data: Interactions) -> None:
        self.data = data

    def applies(self) -> bool:
        """Whether the data has what this signal needs."""
        return True

    def fit(self, *_: Any, **options: Any) -> Scorer:
        """The signal as a `PerItem`, an `ItemToItem` or `Vectors`, with one of each choice."""
        raise NotImplementedError(f"{type(self).__name__} should override fit.")

    def tuned(self, validate: Callable[[Scorer], float]) -> tuple[Scorer, Options]:
        """The best scorer and its options, found one keyword at a time.

        Args:
            validate: The validation score of a scorer that is used alone.
        """
        options = {name: values[0] for name, values in self.choices.items()}
        best_scorer = self.fit(**options)
        best_score = validate(best_scorer) if options else 0
        for name, values in self.choices.items():
            for value in values[1:]:
                scorer = self.fit(**options | {name: value})
                if (score := validate(scorer)) > best_score:
                    best_scorer, best_score, options = scorer, score, options | {name: value}
        return best_scorer, options
