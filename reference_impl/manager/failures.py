"""The manager's errors. Only CorruptCheckpointError ever means that stored bytes are bad."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch.distributed.checkpoint import CheckpointException

from reference_impl.layout import CorruptCheckpointError


class ResumeError(RuntimeError):
    """There are checkpoints, but none that these states can resume from."""


class OtherFormatError(ResumeError):
    """A step was committed in a form that this engine and reader do not read."""


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def gravest(errors: list[BaseException]) -> BaseException:
    """Damage on one rank lets a resume go on only if no rank has any other error."""
    return next((e for e in errors if not isinstance(e, CorruptCheckpointError)), errors[0])


@contextmanager
def plain_errors() -> Iterator[None]:
    """Raise the cause of a CheckpointException, which `except Exception` would miss."""
    try:
        yield
    except CheckpointException as wrapper:
        causes = [cause for _, (cause, _) in sorted(wrapper.failures.items())]
        raise gravest(causes)  # noqa: B904 (it keeps its own cause)
