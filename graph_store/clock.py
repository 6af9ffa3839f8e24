"""The clock against which leases expire."""

from datetime import UTC, datetime

from sqlalchemy import Connection, func, select


def read_database_clock(connection: Connection) -> datetime:
    """Postgres's clock is used, because those of its clients' hosts may differ."""
    if connection.dialect.name == "sqlite":
        return datetime.now(UTC)
    return connection.execute(select(func.now())).scalar_one()
