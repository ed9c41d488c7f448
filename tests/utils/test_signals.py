import signal

import pytest

from surgseg.utils.signals import DeferredSignals, describe_error


@pytest.mark.parametrize(("number", "error_type"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_signal_is_deferred_until_next_item(number, error_type):
    default_handler = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
    previous_handler = signal.signal(number, default_handler)
    processed = []
    try:
        with pytest.raises(error_type), DeferredSignals() as signals:
            for item in signals.iterate_interruptibly(range(3)):
                signal.raise_signal(number)
                processed.append(item)
        assert signal.getsignal(number) == default_handler
    finally:
        signal.signal(number, previous_handler)
    assert processed == [0]


def test_describe_error_joins_message_and_notes():
    error = OSError("The disk\nis full")
    error.add_note("Partial results are in out.")
    assert describe_error(error) == "The disk is full. Partial results are in out."
