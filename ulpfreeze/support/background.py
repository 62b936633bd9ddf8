"""Runs calls in order on another thread."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor


class Background:
    """A call's exception is raised by a later `submit` or `wait`."""

    def __init__(self, max_pending: int) -> None:
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="ulpfreeze")
        self._pending: deque[Future[None]] = deque()
        self._max_pending = max_pending

    def submit(self, call: Callable[[], None]) -> None:
        """Start `call` after the earlier ones. This waits if too many of them are pending."""
        self._pending.append(self._thread.submit(call))
        while self._pending and (len(self._pending) > self._max_pending or self._pending[0].done()):
            self._pending.popleft().result()

    def wait(self) -> None:
        while self._pending:
            self._pending[0].exception()  # if this is interrupted, the call stays pending
            self._pending.popleft().result()
