"""When a save is due. A clock or a signal on any one rank decides for all, at the same step."""

import enum
import signal
import threading
import time
from types import FrameType
from typing import Any

from reference_impl.manager.config import Config
from reference_impl.manager.ranks import Ranks


class Due(enum.IntEnum):
    NO = 0
    YES = 1
    SIGNALLED = 2


class Schedule:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._last_save = time.monotonic()
        self._signalled = False
        self._ranks: Ranks | None = None  # a group of its own: a background save uses the other
        if config.save_on_signals and threading.current_thread() is not threading.main_thread():
            raise ValueError("save_on_signals needs a manager that is made in the main thread")
        self._before = {n: signal.signal(n, self._note) for n in set(config.save_on_signals)}

    def due(self, step: int) -> Due:
        """Collective, if there are signals or seconds to watch."""
        config, seconds = self._config, self._config.interval_seconds
        first = step == 1 and config.enable_first_step_checkpoint
        due = Due(first or (config.interval is not None and step % config.interval == 0))
        if seconds is None and not config.save_on_signals:
            return due
        if self._signalled:
            due = Due.SIGNALLED
        elif seconds is not None and time.monotonic() - self._last_save >= seconds:
            due = Due.YES
        self._ranks = self._ranks or Ranks.join(config.timeout_seconds)
        return Due(self._ranks.highest(due))

    def restart_clock(self) -> None:
        self._last_save = time.monotonic()

    def clear_signal(self) -> None:
        self._signalled = False

    def close(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number, handler in self._before.items():
                if signal.getsignal(number) == self._note:
                    signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if self._ranks is not None:
            self._ranks.leave()

    def _note(self, number: int, frame: FrameType | None) -> None:
        self._signalled = True
        before: Any = self._before.get(number)
        if callable(before) and before is not signal.default_int_handler:
            before(number, frame)
