"""The known-failures file: a check id a line, each with an optional `# reason`."""

from conformance.errors import UsageError, read_at_most
from conformance.masking import shortened

LARGEST_MIB = 1
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "utf_16_le", "utf_16_be", "cp1252"]
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\x1a"))


def read_known_failures(path: str) -> dict[str, str]:
    from charset_normalizer import from_bytes

    data = read_at_most(path, LARGEST_MIB, "known-failures file")
    # No threshold: ids and reasons need not look like prose.
    if (text := from_bytes(data, cp_isolation=_ENCODINGS, threshold=float("inf")).best()) is None:
        raise UsageError(f"{path} is not a text file. Save it as UTF-8.")
    listed = {}
    for number, line in enumerate(str(text).translate(_INVISIBLE).splitlines(), start=1):
        entry, _, reason = line.partition("#")
        words = entry.split()
        if len(words) > 1:
            raise UsageError(
                f"{path}, line {number}: expected one check id, found"
                f" {shortened(entry.strip(), 100)!r}. Put a # before the reason."
            )
        if words:
            listed[words[0]] = reason.strip()
    return listed
