"""Deliver the outbox's events to the operator's webhook."""

import logging
import time
from datetime import UTC, datetime, timedelta

import httpx

from hsgdet.graph_store.database import Database
from hsgdet.graph_store.webhooks.outbox import (
    EVENT_RETENTION,
    WebhookEvent,
    claim_event,
    delete_event,
    initialize_class_cursor,
    insert_class_events,
    postpone_event,
)
from hsgdet.service.background import BackgroundThread
from hsgdet.service.webhooks.signing import build_signed_headers, decode_secret

POLL_SECONDS = 1.0
FIRST_RETRY_SECONDS = 1.0
_MAX_RETRY_SECONDS = 3600
_TIMEOUT_SECONDS = 10
# The timeout applies to each of connecting, sending and receiving.
_LEASE = timedelta(seconds=4 * _TIMEOUT_SECONDS)
log = logging.getLogger(__name__)


class WebhookDispatcher(BackgroundThread):
    def __init__(self, database: Database, url: str, secret: str) -> None:
        super().__init__()
        self._database = database
        self._url = url.strip()
        self._key = decode_secret(secret)
        logging.getLogger("httpx").setLevel(logging.WARNING)  # it logs URLs, which can hold tokens
        initialize_class_cursor(database)

    def _run_loop(self) -> None:
        # With an explicit transport, proxy variables are ignored. Redirects are not followed.
        with httpx.Client(transport=httpx.HTTPTransport(), timeout=_TIMEOUT_SECONDS) as client:
            while not self._stopping.wait(POLL_SECONDS):
                try:
                    insert_class_events(self._database)
                    while not self._stopping.is_set() and (
                        event := claim_event(self._database, _LEASE)
                    ):
                        self._deliver_event(client, event)
                except Exception as error:  # the polling thread must survive any error
                    log.warning("webhook dispatch failed, and will retry: %s", type(error).__name__)

    def _deliver_event(self, client: httpx.Client, event: WebhookEvent) -> None:
        if failure := self._post_event(client, event):
            if datetime.now(UTC) - event.created_at < EVENT_RETENTION:
                seconds = compute_retry_seconds(event.attempt_count)
                log.warning("webhook %s failed (%s); retrying in %g s", event.id, failure, seconds)
                return postpone_event(self._database, event.id, timedelta(seconds=seconds))
            log.error("webhook %s failed (%s), and is dropped", event.id, failure)
        delete_event(self._database, event.id)

    def _post_event(self, client: httpx.Client, event: WebhookEvent) -> str | None:
        """Return the cause of a failure, without the URL. The response's body is not read."""
        body = event.payload.encode()
        headers = build_signed_headers(self._key, event.id, int(time.time()), body)
        try:
            with client.stream("POST", self._url, content=body, headers=headers) as response:
                return None if response.is_success else f"status {response.status_code}"
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            return type(error).__name__


def compute_retry_seconds(attempt_count: int) -> float:
    return min(FIRST_RETRY_SECONDS * 2 ** min(attempt_count - 1, 32), _MAX_RETRY_SECONDS)
