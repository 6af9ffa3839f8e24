"""The event of a finished job."""

from datetime import UTC, datetime

from hsgdet.graph_store.jobs.records import JobRecord
from hsgdet.graph_store.webhooks.outbox import EventContent
from hsgdet.service.jobs.job import Job


def describe_finished_job(record: JobRecord) -> EventContent:
    """The event's data is the job, as `GET /jobs/{id}` returns it."""
    job = Job.from_record(record).model_dump(mode="json")
    return EventContent("job.finished", datetime.now(UTC), job)
