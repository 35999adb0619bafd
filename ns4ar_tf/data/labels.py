"""Maps the values of a label column to clicks, impressions and other event types."""

import re
import unicodedata
from contextlib import suppress

from ns4ar_tf.data.settings import ReadSettings

CLICK_LABELS = {
    *["1", "true", "t", "yes", "y", "pos", "positive", "click", "clicked", "purchase", "buy"],
    *["transaction", "cart", "addtocart", "like", "star", "favorite", "read"],
}
IMPRESSION_LABELS = {
    *["0", "-1", "false", "f", "no", "n", "neg", "negative", "impression", "shown", "show"],
    *["exposed", "exposure", "skip", "skipped", "noclick", "notclicked", "unclicked"],
}
UNDO_EVENT_PATTERN = re.compile(
    r"(is|was)?(return|refund|cancel|dislike|unlike|dismiss|hide|delete|skip|remov(e|al))"
    r"(s|d|[lp]?ed|lation|from.*)?"
)
EVENT_PATTERN = re.compile(
    r"click(ed)?|(impression|shown|expos(ed|ure)|(page)?view(ed)?|pv|neg(ative)?|ignored?)s?"
    f"|{UNDO_EVENT_PATTERN.pattern}"
)
MAX_EVENT_NAMES = 16


def normalize_label(value: object) -> str:
    """The canonical form of `value`: `1.00` and `1E+00` are `1`; `Add to cart` is `addtocart`."""
    text = unicodedata.normalize("NFKC", str(value)).strip().casefold()
    with suppress(ValueError):
        return f"{float(text.replace(',', '.')) + 0:.15g}"
    return re.sub(r"[\s_]|(?<=[a-z])-", "", text)


def parse_labels(text: str | None) -> set[str]:
    """The normalised labels in `text`, the comma-separated value of a flag."""
    return {normalize_label(label) for label in (text or "").split(",")} - {""}


def classify_label(label: str, settings: ReadSettings) -> bool | None:
    """True for a click, False for an impression, and None for any other label.

    Args:
        label: A normalised label.
        settings: Supplies `click_events` and `impression_events`.
    """
    click_events = parse_labels(settings.click_events)
    impression_events = parse_labels(settings.impression_events)
    if label in (click_events or CLICK_LABELS - impression_events):
        return True
    if label in IMPRESSION_LABELS | impression_events:
        return False
    return False if label and click_events and "all" in impression_events else None
