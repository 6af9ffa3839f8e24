from tests.support.doubles import (
    KINDS,
    BlockRuntime,
    FixedClipEmbedder,
    get_word_vector,
    make_object_embedding,
    open_block_service,
)
from tests.support.service import ServiceHarness


def add_class(service, name, **body):
    response = service.client.post("/vocabulary", json={"name": name} | body)
    assert response.status_code == 201, response.text
    return response.json()


def detect_airplane(service, seed=0):
    [result] = service.post_tiles([seed], "pond", learn=False)["results"]
    return next(d for d in result["detections"] if d["status"] == "known")


class AirplaneSubclassRuntime(BlockRuntime):
    """Gives airplanes the embedding of `class_name` and the class confidence `confidence`."""

    def __init__(self, files, class_name, confidence=1):
        super().__init__(files)
        self.semantic_embedding, self.confidence = get_word_vector(files, class_name), confidence

    def _compute_outputs(self, pixels):
        outputs, node = (
            super()._compute_outputs(pixels),
            self.files.config.taxonomy.names.index("airplane"),
        )
        rows = outputs.confidence[:, node] > 0
        outputs.confidence[rows, node] = self.confidence
        outputs.embeddings[rows] = make_object_embedding(self.files, self.semantic_embedding)
        outputs.class_scores[:] *= self.confidence
        return outputs


def test_class_added_by_name_is_detected_on_the_next_request(service):
    before = detect_airplane(service)
    added = add_class(service, "Silo")
    assert (added["class"]["origin"], added["class"]["support"]) == ("user", 0)
    assert [service.detect_label(0, class_name) for class_name in KINDS] == [
        "unknown",
        "Silo",
        "unknown",
    ]
    assert detect_airplane(service) == before
    assert service.client.post("/vocabulary", json={"name": "silo"}).status_code == 409
    service.post_json("/vocabulary/undo", version=added["version"])
    assert service.detect_label(0, "silo") == "unknown"


def test_renamed_class_keeps_its_text_embedding_and_gains_members(service):
    class_id = add_class(service, "silo")["class"]["id"]
    service.client.patch(f"/vocabulary/{class_id}", json={"name": "bin"}).raise_for_status()
    assert service.detect_label(0, "silo") == "bin"
    service.learn_classes(silo=range(5))
    assert service.get_added_classes() == {"bin": 5}


def test_export_preserves_classes_added_by_name(service, files, tmp_path):
    add_class(service, "silo")
    export = service.client.get("/vocabulary/export").content
    with open_block_service(files, data_dir=tmp_path, database_url=None, redis_url=None) as opened:
        other = ServiceHarness(*opened)
        other.client.post("/vocabulary/import", content=export).raise_for_status()
        assert other.detect_label(0, "silo") == "silo"


def test_name_outside_the_lexicon_is_embedded_by_clip(files, tmp_path):
    with open_block_service(files, data_dir=tmp_path) as opened:
        service = ServiceHarness(*opened)
        add_class(service, "farm pond")
        assert [service.detect_label(0, class_name) for class_name in KINDS] == [
            "unknown",
            "unknown",
            "farm pond",
        ]


def test_name_under_a_trained_class_sets_subclass_on_matches(files, tmp_path):
    with open_block_service(
        files, AirplaneSubclassRuntime(files, "fighter jet"), data_dir=tmp_path
    ) as opened:
        service = ServiceHarness(*opened)
        before = detect_airplane(service)
        assert add_class(service, "airliner")["class"]["parent_id"] == before["class_id"]
        assert detect_airplane(service) == before
        add_class(service, "fighter jet")
        assert detect_airplane(service) == before | {"subclass": "fighter jet"}


def test_worker_creates_subclass_only_from_low_confidence_detections(files, tmp_path):
    for confidence, subclass in ((1, None), (0.6, "fighter jet")):
        runtime = AirplaneSubclassRuntime(files, "fighter jet", confidence)
        with open_block_service(files, runtime, data_dir=tmp_path / str(confidence)) as opened:
            service = ServiceHarness(*opened)
            service.learn_classes(pond=range(5))
            assert detect_airplane(service, 9)["subclass"] == subclass


def test_cluster_matching_its_trained_class_creates_no_subclass(service, files):
    clip_embedder = FixedClipEmbedder(files, "airliner")
    clip_embedder.vector = clip_embedder.vector + get_word_vector(files, "airplane")
    service.post_tiles(range(6))
    service.create_worker(clip_embedder).process_batch()
    assert service.get_added_classes() == {}
