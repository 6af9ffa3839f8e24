from fastapi.testclient import TestClient
from starlette.responses import JSONResponse

from hsgdet.service.api.vocabulary_sync import VocabularySyncMiddleware
from hsgdet.service.ipc.shared_memory import SharedMemory
from hsgdet.service.vocabulary_cache import VocabularyCache
from tests.support.doubles import open_block_service


def test_next_request_to_another_process_sees_an_edit(files, tmp_path):
    memory = SharedMemory(2)
    with open_block_service(files, data_dir=tmp_path) as (client, pipeline):
        editor = VocabularySyncMiddleware(client.app, pipeline.vocabulary_cache, memory)
        other_cache = VocabularyCache(pipeline.store, files)  # its polling thread is not started

        async def report_version(scope, receive, send):
            await JSONResponse(other_cache.current.version)(scope, receive, send)

        other_memory = SharedMemory(2, 1, memory.descriptors)
        reader = VocabularySyncMiddleware(report_version, other_cache, other_memory)
        for name in ("silo", "pond"):
            edit = TestClient(editor, "http://localhost").post("/vocabulary", json={"name": name})
            assert TestClient(reader).get("/").json() == edit.raise_for_status().json()["version"]
