"""Deferred handling of SIGINT, SIGTERM and SIGHUP, so that a stopped job leaves consistent output."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Self

SIGTERM_EXIT_STATUS = 128 + signal.SIGTERM
EXPECTED_ERRORS = (ImportError, OSError, ValueError)
"""The exception types whose messages are written for the user."""
_DEFAULT_HANDLERS: dict[int, Callable[[int, FrameType | None], object] | signal.Handlers] = {
    signal.SIGINT: signal.default_int_handler,
    signal.SIGTERM: signal.SIG_DFL,
}
if hasattr(signal, "SIGHUP"):  # Sent when the terminal closes. Windows has no such signal.
    _DEFAULT_HANDLERS[signal.SIGHUP] = signal.SIG_DFL


class DeferredSignals:
    """A context manager that defers termination signals until `iterate_interruptibly` or the end of the block.

    SIGINT is raised as `KeyboardInterrupt`, and SIGTERM and SIGHUP as `SystemExit`. Handlers that the application
    installed are not replaced. Outside the main thread it has no effect.
    """

    def __enter__(self) -> Self:
        self._is_interruptible = False
        self._pending_signal: int | None = None
        self._handled_signals = []
        if threading.current_thread() is threading.main_thread():
            self._handled_signals = [
                number for number, default in _DEFAULT_HANDLERS.items() if signal.getsignal(number) == default
            ]
        for number in self._handled_signals:
            signal.signal(number, self._handle_signal)
        return self

    def __exit__(self, error_type: type[BaseException] | None, *exc_info: object) -> None:
        for number in self._handled_signals:
            signal.signal(number, _DEFAULT_HANDLERS[number])
        if error_type is None or issubclass(error_type, Exception):
            self._raise_pending_signal()

    def iterate_interruptibly[Item](self, items: Iterable[Item]) -> Iterator[Item]:
        """Let signals interrupt the production of an item, but not the caller's processing of it.

        Args:
            items: The source.

        Yields:
            The items, in order.
        """
        try:
            self._allow_interrupts()
            for item in items:
                self._is_interruptible = False
                yield item
                self._allow_interrupts()
        finally:
            self._is_interruptible = False

    def _allow_interrupts(self) -> None:
        self._is_interruptible = True
        self._raise_pending_signal()

    def _handle_signal(self, number: int, frame: FrameType | None) -> None:
        self._pending_signal = number
        if self._is_interruptible:
            self._raise_pending_signal()

    def _raise_pending_signal(self) -> None:
        number, self._pending_signal = self._pending_signal, None
        if number is not None:
            self._is_interruptible = False  # A second signal must not interrupt the cleanup.
            raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(SIGTERM_EXIT_STATUS)


def describe_error(error: BaseException) -> str:
    """Describe the exception that stopped a job.

    Args:
        error: Any exception, including `KeyboardInterrupt` and `SystemExit`.

    Returns:
        One line with the cause and the exception's notes.
    """
    if isinstance(error, KeyboardInterrupt):
        cause = "Interrupted."
    elif isinstance(error, SystemExit):
        cause = "Terminated."
    elif isinstance(error, EXPECTED_ERRORS):
        cause = str(error)
    else:
        cause = f"{type(error).__name__}: {error}"
    notes = getattr(error, "__notes__", [])
    text = " ".join([cause.rstrip(".") + ".", *notes]) if notes else cause
    return " ".join(text.split())
