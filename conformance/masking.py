"""Keep the user's secrets out of results and error messages."""

import dataclasses
import functools
import inspect
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, TypeVar
from urllib.parse import quote, quote_plus, unquote

T = TypeVar("T")

MASK = "***"
_SHORTEST = 4  # masking every "1" or "on" would leave nothing to read
_MOST_ENTRIES = 200
_OUR_WORDS = (
    "id",
    "blocked_by",
    "same_cause_as",
    "level",
    "rule",
    "guarantee",
    "profile",
    "claims",
    "limits",
)
_SECRET_NAME = re.compile(
    r"secret|passw|passphrase|credential|authorization|connection.?str|key.?id$"
    r"|(token|key|cookie|signature)s?$|(^|[^a-z])(auth|bearer|creds?|pass|pat|pwd?|sas|sig)$",
    re.IGNORECASE,
)
_RANDOM = re.compile(r"(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z0-9]{16}")
# Forms that give a secret away by themselves. It is the second group.
_FORMS = [
    re.compile(r"(://[^\s/:@]*:)([^\s/]+)(?=@)"),
    re.compile(r"(://)([^\s/:@]{12,})(?=@)"),
    re.compile(r"(\b(?:Bearer|Basic) )((?=\S*[\d=])[\w.~+/=-]{8,})"),
    re.compile(
        r"((?:token|secret|passw(?:or)?d|credential|signature|\bsig|(?:api|access|account).?key"
        r"(?:.?id)?)(?:=['\"]?|['\"]: ?['\"]))(?!os\.environ)([^\s'\"&;,)]{4,})",
        re.IGNORECASE,
    ),
]

_known: set[str] = set()


def secrets_in(name: object, value: object, depth: int = 4) -> Iterator[str]:
    """The texts in `value` that their name or their form marks as secret.

    Containers and objects are searched, and so is what a function has captured or refers to.
    """
    named = bool(_SECRET_NAME.search(str(name)))
    if isinstance(value, str | bytes) or (named and type(value) is int and value >= 10**5):
        text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
        yield from (match[2] for form in _FORMS for match in form.finditer(text))
        random = _RANDOM.search(text) and not re.search(r"[\s:]|^/", text)
        if (named or random) and not (os.path.isabs(text) and os.path.exists(text)):
            yield text
    elif depth:
        for key, entry in list(_parts(value))[:_MOST_ENTRIES]:
            yield from secrets_in(name if key is None else key, entry, depth - 1)


def _parts(value: Any) -> Iterable[tuple[object, object]]:
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, list | tuple | set):
        return ((None, entry) for entry in value)
    if isinstance(value, functools.partial):
        return [(None, value.func), (None, value.args), *value.keywords.items()]
    if inspect.ismethod(value):
        return [(None, value.__self__), (None, value.__func__)]
    if inspect.isfunction(value):
        parameters = inspect.signature(value, follow_wrapped=False).parameters
        parts: list[tuple[object, object]] = [(n, p.default) for n, p in parameters.items()]
        with suppress(ValueError):  # a captured name that has no value yet
            captured = inspect.getclosurevars(value)
            parts += [*captured.nonlocals.items(), *captured.globals.items()]
        return parts
    if inspect.ismodule(value) or inspect.isclass(value):
        return ()
    try:
        return list(vars(value).items())
    except Exception:  # it has no attributes, or is a proxy that raises when it is looked at
        return ()


def remember(secrets: Iterable[str]) -> None:
    """Mask these from now on, in this process."""
    _known.update(secrets)


def known() -> frozenset[str]:
    """What was remembered, and what the environment holds."""
    ambient = (found for item in os.environ.items() for found in secrets_in(*item))
    # The suite's dummy keys and its own locations begin with its name.
    return frozenset(s for s in (*_known, *ambient) if not s.startswith("dcp-conformance"))


@functools.lru_cache(maxsize=4)
def _pattern(secrets: frozenset[str]) -> re.Pattern[str]:
    """Also as URLs and `repr` spell each, and line by line, since messages are joined up."""
    forms = set()
    for text in secrets:
        raw = os.fsencode(text)
        forms |= {text, text.strip(), " ".join(text.split()), repr(text)[1:-1], ascii(text)[1:-1]}
        forms |= {quote(raw), quote(raw, safe=""), quote_plus(raw), unquote(text)}
        forms |= {line for line in text.splitlines() if len(line) >= 16}
    longest_first = sorted((f for f in forms if len(f) >= _SHORTEST), key=len, reverse=True)
    # A short one, such as "test", counts only as a word of its own.
    each = (
        re.escape(f) if len(f) > 7 else rf"(?<![^\W_]){re.escape(f)}(?![^\W_])"
        for f in longest_first
    )
    return re.compile("|".join(each) or "(?!)")


def masked(value: T) -> T:
    """A text, or a result with all of its texts, without any secret."""
    pattern = _pattern(known())

    def mask(part: Any) -> Any:
        if type(part) is str:
            return functools.reduce(
                lambda text, form: form.sub(rf"\1{MASK}", text), _FORMS, pattern.sub(MASK, part)
            )
        if isinstance(part, tuple):
            return tuple(map(mask, part))
        if isinstance(part, dict):
            return {key: mask(entry) for key, entry in part.items()}
        if dataclasses.is_dataclass(part) and not isinstance(part, type):
            texts = {k: mask(v) for k, v in vars(part).items() if k not in _OUR_WORDS}
            return dataclasses.replace(part, **texts)
        return part

    found: T = mask(value)
    return found


def shortened(text: str, most: int) -> str:
    """Cut between words: half of a secret could no longer be recognised."""
    if len(text) <= most:
        return text
    return re.sub(r"[^\s'\"(]*$", "", text[:most]) + "..."
