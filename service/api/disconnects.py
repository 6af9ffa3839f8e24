"""Cancel a request's work when its client disconnects."""

from collections.abc import Awaitable, Iterable, Iterator
from typing import TypeVar

from anyio import create_task_group, from_thread
from starlette.requests import ClientDisconnect, Request

ResultT = TypeVar("ResultT")
ItemT = TypeVar("ItemT")


async def cancel_on_disconnect(request: Request, work: Awaitable[ResultT]) -> ResultT:
    """Await `work`. Call it after the body is read, because it consumes the request's messages.

    A thread that `work` started stops at its next `anyio.from_thread.check_cancelled()`.

    Raises:
        ClientDisconnect: the client disconnected, and `work` was cancelled.
    """
    failure: Exception = ClientDisconnect()

    async def wait_for_disconnect() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        tasks.cancel_scope.cancel()

    async with create_task_group() as tasks:
        tasks.start_soon(wait_for_disconnect)
        try:
            return await work
        except Exception as error:  # the task group would wrap it in an ExceptionGroup
            failure = error
        finally:
            tasks.cancel_scope.cancel()
    try:
        raise failure
    finally:
        del failure  # a reference cycle would keep the traceback's decoded images in memory


def iter_until_cancelled(items: Iterable[ItemT]) -> Iterator[ItemT]:
    """In a request's thread, yield `items`, and raise once the request is cancelled."""
    for item in items:
        from_thread.check_cancelled()
        yield item
