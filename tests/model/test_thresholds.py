import json

import pytest

from hsgdet.model.artifact import ModelFiles
from hsgdet.model.thresholds import Thresholds


def copy_model(files, directory, thresholds):
    config = files.config.model_dump(mode="json") | {"thresholds": thresholds}
    (directory / "config.json").write_text(json.dumps(config))
    (directory / files.weights_path.name).symlink_to(files.weights_path)
    return ModelFiles.find(directory)


def test_earlier_directory_gets_default_thresholds(files, tmp_path):
    earlier = copy_model(files, tmp_path, {"unknown_threshold": 0.3})
    assert earlier.config.thresholds == Thresholds(unknown_threshold=0.3)


@pytest.mark.parametrize("store_env", ["embedded_env"], indirect=True)
def test_worker_uses_stored_thresholds_and_fingerprint_ignores_them(service, files, tmp_path):
    strict = copy_model(files, tmp_path, {"naming": {"no_class_probability": -1}})
    assert strict.fingerprint == files.fingerprint
    service.post_tiles(range(5))
    assert service.create_worker(files=strict).process_batch() == 5
    assert service.get_added_classes() == {}
