"""Control inversion for a minimiser that owns its loop, so that it can run one step at a time."""

import queue
import threading
from collections.abc import Callable, Generator
from concurrent.futures import Future
from typing import cast

import numpy as np


def run_as_coroutine[Request, Response, Result](
    function: Callable[[Callable[[Request], Response | None]], Result],
) -> Generator[Request, Response, Result]:
    """Run `function(exchange)` in a thread, which waits in `exchange(request)` for a response.

    The generator yields each request, and `exchange` returns what the generator is sent. After
    the generator is closed, `exchange` returns None, and `function` must then return promptly.
    """
    requests = queue.SimpleQueue[Request | Future[Result]]()
    responses = queue.SimpleQueue[Response | None]()
    result, is_closed = Future[Result](), False

    def exchange(request: Request) -> Response | None:
        if is_closed:
            return None
        requests.put(request)
        return responses.get()

    def run_function() -> None:
        try:
            with np.errstate(all="ignore"):
                result.set_result(function(exchange))
        except BaseException as error:
            result.set_exception(error)
        requests.put(result)

    thread = threading.Thread(target=run_function, daemon=True)
    thread.start()
    try:
        while (request := requests.get()) is not result:
            responses.put((yield cast(Request, request)))
        return result.result()
    finally:
        is_closed = True
        responses.put(None)
        # The garbage collector may close the generator from that thread, or while holding a lock.
        if thread is not threading.current_thread():
            thread.join(timeout=1)
