"""Background evaluation of iterators."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice


def prefetch[Item](items: Iterable[Item]) -> Iterator[Item]:
    """Produce each item in a worker thread while the caller processes the previous one.

    Args:
        items: The source. Its exceptions are raised in the caller's thread.

    Yields:
        The items, in order.
    """
    iterator = iter(items)

    def fetch_next() -> list[Item]:
        return list(islice(iterator, 1))

    with ThreadPoolExecutor(max_workers=1, thread_name_prefix="surgseg") as executor:
        future = executor.submit(fetch_next)
        while fetched := future.result():
            future = executor.submit(fetch_next)
            yield fetched[0]
