import subprocess
import sys

import numpy as np

from hsgdet.graph_store.catalog.reader import open_catalog_reader
from hsgdet.service.stores import get_embedded_database_path
from tests.support.catalog import encode_scene, make_scene
from tests.support.doubles import KINDS, encode_image

APPROXIMATE_SEARCH = """
import sys
import numpy as np
from hsgdet.service.catalog import similarity_index

similarity_index.MAX_EXACT_SIZE = 10
index = similarity_index.SimilarityIndex(None, sys.argv[1])
print(*index.search(np.load(sys.argv[2]), sys.argv[3], None, 20)[0])
"""


def test_similar_objects_are_ranked_and_follow_writes_and_deletions(catalog):
    silo, pond = KINDS["silo"], KINDS["pond"]
    [result] = catalog.store(
        encode_scene(make_scene([(9, 9, silo), (9, 99, pond), (9, 199, silo)]))
    )
    query, other_pond, other_silo = sorted(result["detections"], key=lambda d: d["box"])

    def list_similar_ids(**options):
        found = catalog.query(f"/detections/{query['id']}/similar", **options)["detections"]
        similarities = [detection["similarity"] for detection in found]
        assert similarities == sorted(similarities, reverse=True)
        return [detection["id"] for detection in found]

    assert list_similar_ids() == [other_silo["id"], other_pond["id"]]
    [later] = catalog.store(encode_image(make_scene([(9, 9, silo)])), collection="photos")
    later_id = later["detections"][0]["id"]
    assert set(list_similar_ids(limit=2)) == {other_silo["id"], later_id}
    assert list_similar_ids(collection="photos") == [later_id]
    assert list_similar_ids(label="ship") == []
    catalog.client.delete(f"/collections/photos/images/{later['image_id']}").raise_for_status()
    assert list_similar_ids() == [other_silo["id"], other_pond["id"]]
    assert catalog.client.get(f"/detections/{later_id}/similar").status_code == 404


def test_inverted_file_finds_the_same_neighbours(embedded_catalog, tmp_path):
    """It runs in another process, since this one may hold PyTorch."""
    pipeline, colours = embedded_catalog.pipeline, list(KINDS.values())
    blocks = [(10 + 30 * x, 10 + 20 * y, colours[x % 3]) for x in range(6) for y in range(10)]
    [result] = embedded_catalog.store(encode_scene(make_scene(blocks)))
    expected = {d["id"] - 1 for d in result["detections"] if round(d["box"][0]) in (10, 100)}
    with open_catalog_reader(pipeline.store) as reader:
        np.save(tmp_path / "query.npy", reader.read_embeddings(np.array([min(expected)]))[0])
    paths = get_embedded_database_path(pipeline.settings), tmp_path / "query.npy"
    command = [sys.executable, "-c", APPROXIMATE_SEARCH, *paths, pipeline.files.fingerprint]
    assert set(map(int, subprocess.check_output(command).split())) == expected
