"""The thread that finishes a save while training goes on."""

import logging
import threading
from collections.abc import Callable

_logger = logging.getLogger(__name__)
_unfinished: list["BackgroundSave"] = []


class BackgroundSave:
    """What `shardplan.save(..., background=True)` returns. Python waits for it before exiting."""

    def __init__(self, finish: Callable[[], None], logs_failure: bool) -> None:
        self._failure: Exception | None = None
        self._thread = threading.Thread(
            target=self._run, args=(finish, logs_failure), name="shardplan-save", daemon=False
        )
        _unfinished.append(self)
        self._thread.start()

    def done(self) -> bool:
        """Whether the save has ended, well or not."""
        return not self._thread.is_alive()

    def wait(self) -> None:
        """Return once the checkpoint is complete, or raise what stopped it. Any rank may call."""
        self._thread.join()
        if self in _unfinished:
            _unfinished.remove(self)
        if self._failure:
            raise self._failure

    def _run(self, finish: Callable[[], None], logs_failure: bool) -> None:
        try:
            finish()
        except Exception as error:
            self._failure = error
            if logs_failure:
                # The next call that would raise it may be hours away.
                _logger.error("A save in the background failed. %s", error)


def wait_for_saves() -> None:
    """Wait for this process's saves, and raise a failure that the script has not yet seen."""
    while _unfinished:
        _unfinished[0].wait()
