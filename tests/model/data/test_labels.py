import json
import logging
import shutil

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from hsgdet.model.data.datasets import ClassNameMapper
from hsgdet.model.data.images import DataError
from tests.support.doubles import encode_image, make_image
from tests.support.label_sets import load_whole_split, write_files

IMAGE = encode_image(make_image(200, 100, []))
BOX = [20, 10, 60, 40]
COCO = {
    "images": [{"id": 7, "file_name": "images\\a.png"}],
    "categories": [{"id": 3, "name": "storage tank"}],
    "annotations": [{"image_id": 7, "category_id": 3, "bbox": [20, 10, 40, 30]}],
}
DOTA = "40 10 60 25 40 40 20 25 storage-tank 0\n"
VOC = """<?xml version="1.0" encoding="utf-8"?>
<annotation><object><name>storagetank</name>
<bndbox><xmin>20</xmin><xmax>60</xmax><ymin>10</ymin><ymax>40</ymax></bndbox></object></annotation>
"""
FAIR1M = """<annotation><objects><object><possibleresult><name>Storage Tank</name></possibleresult>
<points><point>40.0,10.0</point><point>60,25</point><point>40,40</point><point>20,25</point></points>
</object></objects></annotation>"""
SETS = {
    "coco": {"val.json": json.dumps(COCO, indent=1), "images/a.png": IMAGE},
    "dota": {
        "val/labelTxt/a.txt": "imagesource:GoogleEarth\ngsd:0.25\n" + DOTA,
        "val/images/a.png": IMAGE,
        "train/labelTxt/b.txt": DOTA,
        "train/images/b.png": IMAGE,
    },
    "bare dota": {"a.txt": DOTA, "a.png": IMAGE, "README.txt": "Some tanks."},
    "voc": {
        "ImageSets/Main/val.txt": "a\n",
        "Annotations/a.xml": VOC,
        "Annotations/b.xml": VOC,
        "JPEGImages/a.png": IMAGE,
        "JPEGImages/b.png": IMAGE,
    },
    "fair1m": {"validation/labelXml/a.xml": FAIR1M, "validation/images/a.png": IMAGE},
    "yolo": {
        "data.yaml": "names:\n  0: no\n  1: storage_tank\n",
        "labels/val/a.txt": "1 0.2 0.25 0.2 0.3\n",
        "images/val/a.png": IMAGE,
    },
    "oriented yolo": {
        "classes.txt": "ship\nstorage tank\n",
        "valid/labels/a.txt": "1 0.2 0.1 0.3 0.25 0.2 0.4 0.1 0.25\n",
        "valid/images/a.png": IMAGE,
    },
}


def convert_to_windows_text(files):
    def convert_text(content):
        return "\ufeff\r\n" + content.replace("\n", " \r\n\r\n").replace("storage", "STORAGE")

    return {
        name if name.endswith("a.png") and "val.json" in files else name.upper(): (
            content if isinstance(content, bytes) else convert_text(content)
        )
        for name, content in files.items()
    }


@pytest.mark.parametrize("convert_files", [dict, convert_to_windows_text])
@pytest.mark.parametrize("kind", SETS)
def test_all_label_formats_parse_to_the_same_box(tmp_path, kind, convert_files):
    directory = write_files(tmp_path, convert_files(SETS[kind]) | {"._a.txt": b"\0\5\xff"})
    [image] = load_whole_split(directory, "val", names=ClassNameMapper(["storage tank"]))
    assert image.labels == ("storage tank",)
    np.testing.assert_allclose(image.boxes, [BOX], atol=1e-4)


def test_class_name_variants_are_merged_and_logged(tmp_path, caplog):
    names = ["Storage-Tank", "storage tank", "storagetank", "plane"]
    lines = "".join(DOTA.replace("storage-tank", name) for name in names)
    directory = write_files(tmp_path, {"a.txt": lines, "a.png": IMAGE})
    with caplog.at_level(logging.INFO, "hsgdet"):
        [image] = load_whole_split(
            directory, "val", names=ClassNameMapper(["storage tank"], {"Plane": "airplane"})
        )
    assert image.labels == ("storage tank",) * 3 + ("airplane",)
    assert "'Storage-Tank' is read as 'storage tank'" in caplog.text


def test_unicode_variants_of_a_name_are_one_class():
    names = ["cafe\u0301\xa0roof", "caf\xe9 roof", "\uff43af\xe9-roof"]
    assert list(map(ClassNameMapper(), names)) == ["caf\xe9 roof"] * 3


def test_difficult_flag_is_kept_and_boxes_are_clipped(tmp_path):
    lines = "300 0 310 0 310 9 300 9 ship 0\n-5 90 30 90 30 120 -5 120 ship 1\n1 1 9 1 9 9 1 9 ship"
    [image] = load_whole_split(write_files(tmp_path, {"a.txt": lines, "a.png": IMAGE}), "val")
    assert image.boxes.tolist() == [[0, 90, 30, 100], [1, 1, 9, 9]]
    assert image.difficult == {0}


def test_yolo_image_without_label_file_has_no_labels(tmp_path):
    _, empty = load_whole_split(
        write_files(tmp_path, SETS["yolo"] | {"images/val/b.png": IMAGE}), "val"
    )
    assert (empty.labels, empty.labelled_classes) == ((), {"no", "storage_tank"})


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.txt": DOTA + "\n1 2 3 ship\n"}, r"a\.txt, line 3: expected DOTA"),
        ({"a.txt": DOTA.replace("60", "6,0")}, r"a\.txt, line 1: .*'6,0'"),
        ({"a.txt": "0 0.5 0.5 0.1 0.1"}, "class names in data.yaml"),
        ({"a.txt": "0 50 50 10 10", "classes.txt": "ship"}, "not in pixels"),
        ({"a.txt": "4 0.5 0.5 0.1 0.1", "classes.txt": "ship"}, "no number 4"),
        ({"a.txt": DOTA.encode("utf-16")}, "save it as UTF-8"),
        ({"a.xml": VOC[:-20]}, r"a\.xml is not XML"),
        ({"a.xml": VOC.replace("60", "")}, r"a\.xml, object 1"),
        ({"a.txt": DOTA, "a.xml": VOC}, "have the same stem"),
        ({"b.txt": DOTA}, "has no image"),
        ({"train/a.txt": DOTA}, "for 'val'"),
    ],
)
def test_invalid_labels_raise_a_descriptive_error(tmp_path, files, message):
    with pytest.raises(DataError, match=message):
        load_whole_split(write_files(tmp_path, files | {"a.png": IMAGE}), "val")


@settings(max_examples=200, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(kind=st.sampled_from(list(SETS)), data=st.data())
def test_corrupted_label_file_loads_or_raises_data_error(tmp_path, kind, data):
    files = SETS[kind]
    name = data.draw(st.sampled_from([name for name in files if isinstance(files[name], str)]))
    start = data.draw(st.integers(0, len(files[name])))
    insertion = data.draw(
        st.sampled_from(["nan", "-1e999", "[]", "null", '"', "<", " "]) | st.text()
    )
    corrupted = (
        files[name][:start] + insertion + files[name][start + data.draw(st.integers(0, 9)) :]
    )
    try:
        images = load_whole_split(write_files(tmp_path / kind, files | {name: corrupted}), "val")
    except DataError as error:
        assert str(tmp_path) in str(error)
    else:
        assert all(((image.boxes >= 0) & (image.boxes <= 200)).all() for image in images)


def test_published_files_load(data, tmp_path):
    formats = data / "label_formats"
    ships, _ = load_whole_split(formats / "dota", "val")
    assert (len(ships.labels), set(ships.labels)) == (536, {"ship", "harbor"})
    assert ships.boxes[1].tolist() == [800, 309, 823, 331]
    assert load_whole_split(formats / "fair1m", "val")[1].labels[:2] == ("Cargo Truck", "Small Car")
    shutil.copy(formats / "dior_xml" / "00006.xml", tmp_path)
    [dior] = load_whole_split(
        write_files(tmp_path, {"00006.png": encode_image(make_image(800, 800))}), "val"
    )
    assert dior.boxes.tolist() == [[281, 185, 360, 289], [498, 565, 557, 665]]
