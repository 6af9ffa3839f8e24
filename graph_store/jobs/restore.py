"""Merge a backup's jobs into a store."""

from sqlalchemy import Connection, select

from hsgdet.graph_store import tables
from hsgdet.graph_store.jobs.tables import job_results, jobs

JOB_TABLES = (jobs, job_results)
_NO_GENERATION = -1


def prepare_jobs_for_restore(backup: Connection, target: Connection) -> None:
    """Change both databases so that inserting the backup's jobs into `target` merges them.

    A job in the backup replaces the store's copy, and moves to the generation of `target` if its
    vocabulary version is the backup's. Other jobs keep their results and their old generation,
    so they cannot run. All leases are revoked.
    """
    old, new = (c.scalar(select(tables.store.c.generation)) for c in (backup, target))
    backup.execute(jobs.update().where(jobs.c.generation != old).values(generation=_NO_GENERATION))
    backup.execute(jobs.update().filter_by(generation=old).values(generation=new))
    for connection in (backup, target):
        connection.execute(
            jobs.update()
            .filter_by(status="running")
            .values(status="queued", lease_owner=None, lease_expires_at=None)
        )
    for job_ids in backup.scalars(select(jobs.c.id)).partitions(500):
        target.execute(jobs.delete().where(jobs.c.id.in_(job_ids)))
        target.execute(job_results.delete().where(job_results.c.job_id.in_(job_ids)))
