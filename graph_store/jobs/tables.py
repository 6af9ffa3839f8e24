"""Table definitions for jobs. Their scenes are files, outside the database."""

from sqlalchemy import BigInteger, Column, Integer, LargeBinary, String, Table, Text

from hsgdet.graph_store.tables import UtcTime, metadata

jobs = Table(
    "jobs",
    metadata,
    Column("id", String(32), primary_key=True),
    Column("status", String(16), nullable=False, index=True),
    Column("error", Text),
    Column("model", Text, nullable=False),
    # The device of the server that accepted the job. Null allows any device.
    Column("device", String(16)),
    Column("generation", Integer, nullable=False),
    Column("vocabulary_version", Integer, nullable=False),
    Column("created_at", UtcTime, nullable=False, index=True),
    Column("expires_at", UtcTime, index=True),
    # The last time at which a running server had the job's scene, model and device.
    Column("serviceable_at", UtcTime, nullable=False),
    # The number of claims since the last stored row, except those ended by a clean shutdown.
    Column("attempt_count", Integer, nullable=False),
    Column("lease_owner", String(32)),
    Column("lease_expires_at", UtcTime),
    # 0 once the scene is evicted.
    Column("scene_bytes", BigInteger, nullable=False),
    # JSON that only the service interprets: the options and the progress.
    Column("details", Text, nullable=False),
)

# The detections of each finished row of slices.
job_results = Table(
    "job_results",
    metadata,
    Column("job_id", String(32), primary_key=True),
    Column("row_index", Integer, primary_key=True, autoincrement=False),
    Column("detection_count", Integer, nullable=False),
    Column("payload", LargeBinary, nullable=False),
)
