"""Standard column names for each role."""

import re
import unicodedata
from functools import lru_cache

ID_SUFFIXES, CODE_SUFFIXES = ("id", "idx", "index"), ("code", "no", "number", "key")


def _combine_words(words: str, suffixes: tuple[str, ...] = ("", *ID_SUFFIXES)) -> set[str]:
    return {word + suffix for word in words.split() for suffix in suffixes}


ITEM_NOUNS = "movie video product article answer book song track news post business venue"
# Items in some logs, and attributes in others.
AMBIGUOUS_NOUNS = "artist ad content doc game app location"
# For each role, tiers of names in descending order of precedence.
STANDARD_NAMES = {
    "user": [
        _combine_words("user") | {"uid"},
        _combine_words("customer visitor member client account reviewer reader listener buyer"),
        _combine_words("session") | {"username"},
        _combine_words("user customer member client account", CODE_SUFFIXES),
        _combine_words("household", (*ID_SUFFIXES, *CODE_SUFFIXES)),
    ],
    "item": [
        _combine_words("item") | {"iid"},
        _combine_words(ITEM_NOUNS) | {"sku", "asin", "isbn"},
        _combine_words(AMBIGUOUS_NOUNS, ID_SUFFIXES) | {"artist", "game"},
        _combine_words("item product article stock sku", ("id", *CODE_SUFFIXES)),
    ],
    "label": [
        {"click", "isclick", "clicked", "isclicked", "clk", "label"},
        {"event", "eventtype", "eventname", "action", "behavior", "behaviortype", "interaction"},
    ],
    "rating": [
        {"rating", "ratings", "stars", "overall"},
        {"score", "weight", "count", "clicks", "plays", "playcount"},
    ],
    "time": [
        {"timestamp", "timems", "timestampms", "ts", "unixtime", "unixreviewtime", "eventtime"},
        {"datetime", "createdat", "eventtimestamp"},
        {"time"},
        {"date", "eventdate"},
        {"invoicedate", "orderdate", "purchasedate", "transactiondate"},
    ],
}
QUANTITY_NAME = re.compile(
    r"(items?|lineitems?|order|product|purchase)?(quantity|qty|units|amount)(ordered|sold)?"
)


@lru_cache(maxsize=4096)
def normalize_name(name: str) -> str:
    """One key for `userId`, `User ID` and `user_id:token`. A unit in parentheses is removed."""
    name = re.sub(r"(?<=.)#$", "no", unicodedata.normalize("NFKC", name).casefold().strip())
    return re.sub(r":(token|float)(_seq)?$|\(.*\)|[\W_]", "", name)


def find_column(reference: str, names: list[str]) -> str | None:
    """The one of `names` that `reference` denotes, as a name or as a position from 1."""
    matches = [name for name in names if name == reference]
    matches += [name for position, name in enumerate(names, 1) if str(position) == reference]
    matches += [name for name in names if normalize_name(name) == normalize_name(reference)]
    return matches[0] if matches else None


def find_standard_columns(names: list[str], role: str) -> list[str]:
    """Those of `names` that are in the first tier of standard names for `role` that has any."""
    tiers = ([n for n in names if normalize_name(n) in tier] for tier in STANDARD_NAMES[role])
    return next(filter(None, tiers), [])


def find_id_columns(names: list[str], role: str) -> list[str]:
    """Those of `names` that denote an attribute table's id. A bare noun may be an attribute."""
    nouns = f"{ITEM_NOUNS} {AMBIGUOUS_NOUNS}".split()
    names = [name for name in names if normalize_name(name) not in nouns]
    standard = find_standard_columns(names, role)
    plain = [name for name in names if normalize_name(name) == "id"]
    is_ambiguous = standard and normalize_name(standard[0]) in _combine_words(AMBIGUOUS_NOUNS)
    return plain + standard if is_ambiguous else standard + plain
