"""A job's stored detections: one zlib-compressed JSON Lines payload for each row of slices."""

import zlib
from collections.abc import Iterator, Sequence

from hsgdet.graph_store.database import Database
from hsgdet.graph_store.jobs.records import ResultRow, read_result_counts, read_result_payload
from hsgdet.service.output.report import encode_json_lines
from hsgdet.service.schemas import Detection


def encode_result_row(detections: Sequence[Detection]) -> ResultRow:
    return ResultRow(len(detections), zlib.compress(encode_json_lines(detections), level=1))


class JobResults:
    """The rows that a job had stored when this object was created."""

    def __init__(self, database: Database, job_id: str) -> None:
        self._database = database
        self._job_id = job_id
        self._counts = read_result_counts(database, job_id)
        self.total = sum(self._counts)

    def iter_detections(self, offset: int = 0) -> Iterator[Detection]:
        for row_index, count in enumerate(self._counts):
            if offset < count:
                payload = read_result_payload(self._database, self._job_id, row_index)
                lines = zlib.decompress(payload).splitlines()[offset:]
                yield from map(Detection.model_validate_json, lines)
            offset = max(0, offset - count)
