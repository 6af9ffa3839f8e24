"""Store exceptions."""

import redis
from sqlalchemy import exc

TRANSIENT_STORE_ERRORS = (
    exc.OperationalError,  # also a full disk
    exc.InterfaceError,
    exc.InternalError,  # a read-only standby
    exc.TimeoutError,
    redis.RedisError,
)
"""Errors that a retry may resolve. Errors caused by invalid data are excluded."""

DatabaseError = exc.SQLAlchemyError
"""Any error from the database or its driver."""

DatabaseValueError = exc.DataError
"""The database rejected a value, such as an integer outside its column's range."""


class StoreError(RuntimeError):
    """The store's state or configuration prevents the operation."""
