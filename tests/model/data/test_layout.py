"""Sets as labelling tools export them, with and without splits."""

import json
import math

import numpy as np
import pytest

from hsgdet.model.data.datasets import load_split
from hsgdet.model.data.images import DataError
from tests.support.doubles import encode_image, make_image
from tests.support.label_sets import load_whole_split, write_files

IMAGE = encode_image(make_image(200, 100, []))
# The two splits differ in their class, so that a confusion of equal file names is detected.
NAMES = "names: [ship, tank]\n"
YOLO = {"ship": "0 0.2 0.25 0.2 0.3", "tank": "1 0.2 0.25 0.2 0.3"}
OBB = {"ship": "0 .2 .1 .3 .25 .2 .4 .1 .25", "tank": "1 .2 .1 .3 .25 .2 .4 .1 .25"}
DOTA = {name: f"40 10 60 25 40 40 20 25 {name} 0" for name in YOLO}
BNDBOX = "<bndbox><xmin>20</xmin><ymin>10</ymin><xmax>60</xmax><ymax>40</ymax></bndbox>"


def make_voc(name, shape=BNDBOX, size=(200, 100)):
    header = "<size><width>{}</width><height>{}</height></size>".format(*size)
    return f"<annotation>{header}<object><name>{name}</name>{shape}</object></annotation>"


def make_coco(name, *file_names, categories=(), image=(), **annotation):
    images = [{"id": i, "file_name": file, **dict(image)} for i, file in enumerate(file_names)]
    annotations = [
        {"image_id": i, "category_id": 1, "bbox": [20, 10, 40, 30], "segmentation": []} | annotation
        for i in range(len(images))
    ]
    categories = [*categories, {"id": 1, "name": name, "supercategory": "vehicle"}]
    document = {"images": images, "categories": categories, "annotations": annotations}
    return json.dumps(document, indent=1)


def make_split_files(templates, contents, train="train", val="val"):
    """Return an image and a label file for each split, from their two path templates."""
    files = {}
    for split, name in ((train, "ship"), (val, "tank")):
        image, label = (template.format(split) for template in templates)
        files |= {image: IMAGE, label: contents[name]}
    return files


VOC = {name: make_voc(name) for name in YOLO}
COCO = {name: make_coco(name, "a.png") for name in YOLO}
BY_SPLIT = ("{}/images/a.png", "{}/labels/a.txt")
BY_ROLE = ("images/{}/a.png", "labels/{}/a.txt")
FLAT_YOLO = make_split_files(("images/{}.png", "labels/{}.txt"), YOLO, "a", "b")
FLAT_VOC = make_split_files(("JPEGImages/{}.png", "Annotations/{}.xml"), VOC, "a", "b")
SPLIT_SETS = {
    "roboflow coco": make_split_files(("{}/a.png", "{}/_annotations.coco.json"), COCO, val="valid"),
    "roboflow voc": make_split_files(("{}/a.rf.1.png", "{}/a.rf.1.xml"), VOC, val="valid"),
    "roboflow yolo": make_split_files(BY_SPLIT, YOLO, val="valid")
    | {"data.yaml": NAMES + "train: ../train/images\nval: ../valid/images\ntest: ../test/images"},
    "roboflow dota": make_split_files(("{}/images/a.png", "{}/labelTxt/a.txt"), DOTA, val="valid")
    | {"data.yaml": NAMES + "path: ../datasets/roboflow\ntrain: train/images\nval: valid/images"},
    "cvat coco": make_split_files(("images/{}/a.png", "annotations/instances_{}.json"), COCO),
    "cvat coco subsets": make_split_files(
        ("images/{}/a.png", "annotations/instances_{}.json"), COCO, "Train", "Validation"
    ),
    "coco 2017": make_split_files(
        ("{}/a.png", "annotations/instances_{}.json"), COCO, "train2017", "val2017"
    )
    | {"annotations/captions_val2017.json": '{"images": [], "annotations": []}'},
    "coco with other names": make_split_files(("{}/a.png", "boats-{}.json"), COCO),
    "cvat darknet": make_split_files(("obj_{}_data/a.png", "obj_{}_data/a.txt"), YOLO)
    | {"obj.names": "ship\ntank"}
    | {f"{split}.txt": f"data/obj_{split}_data/a.png" for split in ("train", "val")},
    "cvat ultralytics": make_split_files(BY_ROLE, OBB)
    | {"data.yaml": NAMES + "path: .\ntrain: train.txt\nval: val.txt"}
    | {f"{split}.txt": f"data/images/{split}/a.png" for split in ("train", "val")},
    "yolo directories": make_split_files(BY_ROLE, OBB, "north", "south")
    | {"sets.yml": NAMES + "train: images/north\nval: [images/south/]\ntest:"},
    "yolo misleading directories": make_split_files(BY_SPLIT, YOLO, "val", "test")
    | {"data.yaml": NAMES + "train: val/images\nval: test/images"},
    "yolo root": make_split_files(("x/{}/images/a.png", "x/{}/labels/a.txt"), YOLO, "p", "q")
    | {"data.yaml": NAMES + "path: x\ntrain: p\nval: q/images"},
    "yolo paths of another machine": make_split_files(BY_SPLIT, YOLO, "p", "q")
    | {"data.yaml": NAMES + "train: /content/set/p/images\nval: C:\\set\\q\\images"},
    "yolo stale paths": make_split_files(BY_SPLIT, YOLO)
    | {"data.yaml": NAMES + "train: old/fit.txt\nval: old/check.txt"},
    "yolo lists": FLAT_YOLO
    | {"data.yaml": NAMES + "train: lists/fit.txt\nval: lists/check.txt"}
    | {"lists/fit.txt": "./images/a.png", "lists/check.txt": "D:\\set\\images\\b.png"},
    "yolo beside original dota": make_split_files(BY_ROLE, OBB)
    | {"data.yaml": NAMES, "labels/val_original/a.txt": DOTA["ship"], "args.yaml": "val: true"},
    "dota beside results": make_split_files(BY_SPLIT, DOTA) | {"result.json": "[]"},
    "dota suffixes": make_split_files(("images/{}/a.png", "labels/{}_original/a.txt"), DOTA),
    "voc with masks and class lists": FLAT_VOC
    | {"ImageSets/Main/train.txt": "a", "ImageSets/Main/val.txt": "b"}
    | {"ImageSets/Main/ship_val.txt": "a -1\nb 1", "ImageSets/Segmentation/val.txt": "a"}
    | {"SegmentationClass/a.png": IMAGE, "SegmentationObject/b.png": IMAGE},
    "voc with class lists only": FLAT_VOC
    | {"ImageSets/Main/ship_train.txt": "a  1", "ImageSets/Main/ship_val.txt": "b -1"},
    "voc with subdirectories": make_split_files(
        ("JPEGImages/{}/a.png", "Annotations/{}/a.xml"), VOC, "p", "q"
    )
    | {"ImageSets/Main/train.txt": "p/a", "ImageSets/Main/val.txt": "q/a"},
}


@pytest.mark.parametrize("layout", SPLIT_SETS)
def test_each_split_has_its_own_image_and_label(tmp_path, layout):
    write_files(tmp_path, SPLIT_SETS[layout])
    [train], [val] = load_split(tmp_path, "train"), load_split(tmp_path, "val")
    assert (train.labels, val.labels) == (("ship",), ("tank",))
    assert train.path != val.path
    np.testing.assert_allclose([train.boxes, val.boxes], [[[20, 10, 60, 40]]] * 2, atol=1e-4)


def test_yolo_yaml_can_name_images_outside_the_set(tmp_path):
    files = make_split_files(BY_ROLE, YOLO, "p", "q")
    config = NAMES + f"path: {tmp_path}\ntrain: images/p\nval: config/check.txt"
    write_files(
        tmp_path, files | {"config/a.yaml": config, "config/check.txt": "../images/q/a.png"}
    )
    labels = [load_split(tmp_path / "config", split)[0].labels for split in ("train", "val")]
    assert labels == [("ship",), ("tank",)]


def test_linked_directories_are_read_and_a_link_cycle_is_not(tmp_path):
    write_files(tmp_path, {"store/a.png": IMAGE, "set/val/labels/a.txt": DOTA["ship"]})
    (tmp_path / "set/val/images").symlink_to(tmp_path / "store")
    (tmp_path / "set/val/parent").symlink_to(tmp_path / "set")
    assert len(load_split(tmp_path / "set", "val")) == 1


def make_ten_files(template, content):
    return {template.format(number): content for number in range(10)}


TEN_IMAGES = make_ten_files("images/{}.png", IMAGE)
TEN_YOLO = TEN_IMAGES | make_ten_files("labels/{}.txt", YOLO["ship"])
UNSPLIT_SETS = {
    "label studio coco": TEN_IMAGES
    | {"result.json": make_coco("ship", *make_ten_files("../../media/upload/1/{}.png", None))},
    "label studio yolo": TEN_YOLO | {"classes.txt": "ship", "notes.json": '{"categories": []}'},
    "cvat coco": make_ten_files("images/default/{}.png", IMAGE)
    | {"annotations/instances_default.json": make_coco("ship", *make_ten_files("{}.png", None))},
    "cvat voc": make_ten_files("JPEGImages/{}.png", IMAGE)
    | make_ten_files("SegmentationClass/{}.png", IMAGE)
    | make_ten_files("Annotations/{}.xml", VOC["ship"])
    | {"ImageSets/Main/default.txt": "\n".join("0123456789"), "labelmap.txt": "ship:1,2,3::"},
    "yolo with one directory for both splits": TEN_YOLO
    | {"data.yaml": NAMES + "train: images\nval: ./images/"},
    "unrecognised directories": {
        f"{('train_station', 'holdout')[n % 2]}/{n}.{extension}": content
        for n in range(10)
        for extension, content in (("png", IMAGE), ("txt", DOTA["ship"]))
    },
}


@pytest.mark.parametrize("layout", UNSPLIT_SETS)
def test_set_without_splits_holds_out_a_fifth(tmp_path, layout):
    write_files(tmp_path, UNSPLIT_SETS[layout])
    train, val = ({i.path for i in load_split(tmp_path, split)} for split in ("train", "val"))
    assert (len(train), len(val), len(train | val)) == (8, 2, 10)
    assert [image.labels for image in load_whole_split(tmp_path, "val")] == [("ship",)] * 10


def test_split_can_have_any_name(tmp_path):
    write_files(tmp_path, make_split_files(BY_SPLIT, DOTA, val="holdout"))
    assert load_split(tmp_path, "holdout")[0].labels == ("tank",)
    with pytest.raises(DataError, match="for 'val'; its splits include train"):
        load_split(tmp_path, "val")


def test_trainval_is_trained_on_if_there_is_no_train_or_val(tmp_path):
    write_files(tmp_path, FLAT_VOC | {"Main/trainval.txt": "a", "Main/test.txt": "b"})
    assert [image.labels for image in load_split(tmp_path, "train")] == [("ship",)]


@pytest.mark.parametrize(
    "reference",
    ["images\\1/a b.png", "/data/local-files/?d=x/a%20b.png", "https://host/a%20b.png?key=1"],
)
def test_label_studio_image_references_are_resolved(tmp_path, reference):
    write_files(tmp_path, {"images/a b.png": IMAGE, "result.json": make_coco("ship", reference)})
    assert load_whole_split(tmp_path, "val")[0].path == tmp_path / "images/a b.png"


def test_roboflow_parent_category_is_not_a_labelled_class(tmp_path):
    parent = {"id": 0, "name": "vehicle", "supercategory": "none"}
    write_files(
        tmp_path, {"a.png": IMAGE, "val.json": make_coco("bus", "a.png", categories=[parent])}
    )
    assert load_split(tmp_path, "val")[0].labelled_classes == {"bus"}


# The box [20, 10, 60, 40], rotated clockwise by the angle whose sine is 0.6.
ANGLE = math.asin(0.6)
CORNERS = [33, 1, 65, 25, 47, 49, 15, 25]
CVAT_ROTATION = f"<attribute><name>rotation</name><value>{math.degrees(ANGLE)}</value></attribute>"
ROBNDBOX = f"<robndbox><cx>40</cx><cy>25</cy><w>40</w><h>30</h><angle>{ANGLE}</angle></robndbox>"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.xml", make_voc("ship", f"{BNDBOX}<attributes>{CVAT_ROTATION}</attributes>")),
        ("a.xml", make_voc("ship", ROBNDBOX)),
        ("val.json", make_coco("ship", "a.png", attributes={"rotation": math.degrees(ANGLE)})),
        ("val.json", make_coco("ship", "a.png", bbox=[], segmentation=[CORNERS + CORNERS[:2]])),
    ],
    ids=["cvat voc", "rolabelimg", "cvat coco", "closed ring"],
)
def test_rotated_boxes_give_their_corners(tmp_path, name, content):
    [image] = load_whole_split(write_files(tmp_path, {"a.png": IMAGE, name: content}), "val")
    np.testing.assert_allclose(image.corners.ravel(), CORNERS, atol=1e-3)
    np.testing.assert_allclose(image.boxes, [[15, 1, 65, 49]], atol=1e-3)


def test_zero_rotation_is_an_upright_box(tmp_path):
    content = make_coco("ship", "a.png", attributes={"occluded": False, "rotation": 0.0})
    [image] = load_split(write_files(tmp_path, {"a.png": IMAGE, "val.json": content}), "val")
    assert not image.is_oriented


def make_invalid_coco(**options):
    return {"val.json": make_coco("ship", "a.png", **options)}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"val.json": ""}, r"val\.json, line 1, column 1: it is truncated"),
        ({"val.json": '{\n"images": [\n{"id": 1}}'}, r"line 3, column 10: .* JSON at '}'"),
        ({"val.json": "[]"}, "not a COCO dataset: it has no list named 'categories'"),
        (make_invalid_coco(category_id=9), r"annotations\[0\]: 'categories' has no .* id 9"),
        (make_invalid_coco(image_id=None), r"annotations\[0\]: it has no 'image_id'"),
        (make_invalid_coco(bbox=[1, 2, 3, 4, 0.5]), r"annotations\[0\]: 'bbox' must be \[x,"),
        (make_invalid_coco(bbox=[1, 2, None, 4]), "bbox: expected a finite number, not null"),
        (make_invalid_coco(categories=[{"id": 1, "name": "x"}]), r"categories\[1\]: id 1 already"),
        (make_invalid_coco(image={"width": 400, "height": 200}), "400 x 200.* at 200 x 100"),
        ({"val.json": make_coco("ship", "b.png")}, r"images\[0\]: the image 'b.png' does not"),
        ({"val.json": make_coco("ship", "b.png"), "train/b.png": IMAGE}, "'b.png' does not exist"),
        ({"val.json": make_coco("ship", "b.png"), "p/b.png": IMAGE, "q/b.png": IMAGE}, "both"),
        ({"a.xml": make_voc("ship", size=(100, 200))}, r"a\.xml, <size>: .* 100 x 200"),
        ({"data.yaml": "nc: 1\nnames: [a, b\nval: x"}, r"data\.yaml, line 2: it is not valid YAML"),
        ({"data.yaml": "names:\n\t0: a"}, r"data\.yaml, line 2: it is not valid YAML"),
        ({"data.yaml": "names: ship"}, "'names' must be a list"),
        ({"data.yaml": "names: {x: ship}"}, "the key 'x' in 'names'"),
        ({"data.yaml": NAMES + "val: x"}, r"data\.yaml: 'val' names 'x', which does not exist"),
        ({"data.yaml": NAMES + "kpt_shape: [2, 2]"}, "keypoint labels"),
        ({"a.txt": DOTA["ship"], "val.txt": "\nb.png"}, r"val\.txt, line 2: the image 'b.png'"),
        ({"a.txt": DOTA["ship"]}, "fewer than 5 images"),
        ({}, "has no labels for 'val' as COCO"),
    ],
)
def test_invalid_set_names_the_file_the_record_and_the_cause(tmp_path, files, message):
    with pytest.raises(DataError, match=message) as raised:
        load_split(write_files(tmp_path, files | {"a.png": IMAGE}), "val")
    assert str(tmp_path) in str(raised.value)
    assert "Error" not in str(raised.value).replace(str(tmp_path), "")
