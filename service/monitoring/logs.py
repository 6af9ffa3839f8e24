"""JSON logging, one object per line, which also prevents log injection."""

import logging
from contextvars import ContextVar

from pythonjsonlogger.json import JsonFormatter

request_id: ContextVar[str | None] = ContextVar("request_id", default=None)


def configure_json_logging() -> None:
    handler = logging.StreamHandler()
    names = {"levelname": "level", "name": "logger"}
    handler.setFormatter(
        JsonFormatter(["levelname", "name", "message"], rename_fields=names, timestamp=True)
    )
    handler.addFilter(_add_request_id)
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)


def _add_request_id(record: logging.LogRecord) -> bool:
    if current := request_id.get():
        record.request_id = current
    return True
