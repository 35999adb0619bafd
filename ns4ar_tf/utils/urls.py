"""The URLs of databases and object stores. Their text form never has a credential."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote, unquote

from ns4ar_tf.errors import MASK, InputError

POSTGRESQL, SQLITE, S3 = "postgresql", "sqlite", "s3"
_SCHEMES = {POSTGRESQL: POSTGRESQL, "postgres": POSTGRESQL, SQLITE: SQLITE, S3: S3}
_URL = re.compile(
    r"(?P<scheme>[A-Za-z][\w+.-]+)://(?:(?P<user_info>[^/?]*)@)?(?P<host>[^/?]*)"
    r"/?(?P<path>[^?]*)\??(?P<parameters>.*)",
    re.DOTALL,
)
_HOST_AND_PORT = r"(\[[^]]+\]|[^:,\[]*)(:\d+)?"
_HOST_PATTERNS = {POSTGRESQL: rf"{_HOST_AND_PORT}(,{_HOST_AND_PORT})*", SQLITE: "", S3: r"[\w.-]+"}
_EXAMPLES = {
    POSTGRESQL: "postgresql://USER@HOST:PORT/DATABASE?table=NAME",
    SQLITE: "sqlite:///FILE?table=NAME",
    S3: "s3://BUCKET/KEY",
}
_SECRET_PARAMETER = re.compile(r".*(password|secret|token|_key)", re.IGNORECASE)

# Settings are stored, logged and sent to workers, so they hold only the masked text of a URL.
_URLS_BY_MASKED_TEXT: dict[str, Url] = {}


@dataclass(frozen=True)
class Url:
    """A table, a query or an object. `str` and `repr` leave out the credentials.

    Args:
        scheme: POSTGRESQL, SQLITE or S3.
        host: The host and port, or the bucket.
        path: The database, the file or the key, as it was written.
        user: The user or the access key, decoded.
        password: The password or the secret key, decoded.
        parameters: The decoded values after the question mark.
    """

    scheme: str
    host: str
    path: str
    user: str = field(default="", repr=False)
    password: str = field(default="", repr=False)
    parameters: Mapping[str, str] = field(default_factory=dict, repr=False)

    @classmethod
    def parse(cls, text: str) -> Url:
        """The URL that `text` is, or that `conceal_credentials` returned `text` for.

        A mask from another process is dropped, so that the environment's credentials apply.
        """
        return _URLS_BY_MASKED_TEXT.get(text) or cls._parse_text(text)

    @classmethod
    def _parse_text(cls, text: str) -> Self:
        match = _URL.fullmatch(text)
        assert match is not None
        if not (scheme := _SCHEMES.get(match["scheme"].lower())):
            examples = ", ".join(_EXAMPLES.values())
            raise InputError(f"{match['scheme']}:// URLs are not supported. These are: {examples}.")
        pairs = [entry.partition("=") for entry in match["parameters"].split("&") if entry]
        # An unescaped delimiter moves part of a password elsewhere, so the message omits `text`.
        if (
            not re.fullmatch(_HOST_PATTERNS[scheme], match["host"])
            or not all(separator for _, separator, _ in pairs)
            or (scheme == POSTGRESQL and "@" in match["path"] + match["parameters"])
        ):
            raise InputError(
                f"A URL does not have the form {_EXAMPLES[scheme]}. Percent-encode each of "
                "/ ? @ & , in a password or a parameter, as in %40 for @."
            )
        user, _, password = (match["user_info"] or "").partition(":")
        user, password = ("" if part == MASK else unquote(part) for part in (user, password))
        parameters = {unquote(name): unquote(value) for name, _, value in pairs if value != MASK}
        return cls(scheme, match["host"], match["path"], user, password, parameters)

    def has_same_location(self, other: object) -> bool:
        """Whether `other` is a URL of the same table or object, whatever its credentials."""
        return isinstance(other, Url) and self._get_location() == other._get_location()

    def _get_location(self) -> tuple[str | None, ...]:
        return self.scheme, self.host, self.path.rstrip("/"), self.parameters.get("table")

    def reveal_credentials(self) -> str:
        """The whole URL, for a driver."""
        return self._format(_encode(self.user), _encode(self.password), mask_parameters=False)

    def __str__(self) -> str:
        user = self.user and (MASK if self.scheme == S3 else _encode(self.user))
        return self._format(user, self.password and MASK, mask_parameters=True)

    def _format(self, user: str, password: str, mask_parameters: bool) -> str:
        user_info = f"{user}:{password}@" if password else f"{user}@" if user else ""
        parameters = "&".join(
            f"{_encode(name)}="
            + (MASK if mask_parameters and _SECRET_PARAMETER.match(name) else _encode(value))
            for name, value in self.parameters.items()
        )
        location = f"{self.scheme}://{user_info}{self.host}/{self.path}"
        return f"{location}?{parameters}" if parameters else location


def is_url(value: Any) -> bool:
    """Whether `value` is text that starts like a URL, of any scheme."""
    return isinstance(value, str) and _URL.fullmatch(value) is not None


def parse_if_url(value: Any) -> Any:
    """`value` as a `Url` if it is the text of one, and otherwise unchanged."""
    return Url.parse(value) if is_url(value) else value


def parse_location(text: str) -> Path | Url:
    """The URL or the local path that `text` names."""
    return Url.parse(text) if is_url(text) else Path(text)


def conceal_credentials(value: Any) -> Any:
    """`value`, masked if it is a URL. In this process, `Url.parse` restores the credentials."""
    if not is_url(value):
        return value
    url = Url.parse(value)
    if MASK not in (text := str(url)):
        return value
    _URLS_BY_MASKED_TEXT[text] = url
    return text


def _encode(text: str) -> str:
    return quote(text, safe="")
