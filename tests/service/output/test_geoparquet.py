import io

import geopandas
import pytest

from hsgdet.model.imagery.options import ReadOptions
from hsgdet.service.output.formats import FORMATS
from hsgdet.service.output.report import ImageReport, Report
from hsgdet.service.schemas import Detection, DetectReply
from tests.support.doubles import make_image
from tests.support.rasters import UTM, encode_tiff


class TaggedDetection(Detection):
    tag: int


@pytest.mark.parametrize("blocks", [[], [(100, 40, 140, 60)]])
def test_geoparquet_opens_in_geopandas(service, blocks):
    content = encode_tiff(make_image(blocks=blocks), **UTM)
    response = service.client.post("/detect?format=parquet", content=content).raise_for_status()
    frame = geopandas.read_parquet(io.BytesIO(response.content))
    assert frame.crs.equals("OGC:CRS84")
    assert list(frame.label) == ["airplane"] * len(blocks)
    assert list(frame.to_crs(UTM["crs"]).area) == pytest.approx([200] * len(blocks), abs=1)


@pytest.mark.parametrize("format_name", ["parquet", "gpkg"])
def test_tables_hold_extra_columns_and_null_geometries(service, format_name, tmp_path):
    contents = encode_tiff(make_image(), **UTM), encode_tiff(make_image())
    results = DetectReply.model_validate(service.post(*contents)).results
    images = [
        ImageReport(None, result, [TaggedDetection(**dict(d), tag=7) for d in result.detections])
        for result in results
    ]
    with (path := tmp_path / f"out.{format_name}").open("wb") as file:
        FORMATS[format_name].write(Report("", 1, ReadOptions(), images, {"tag": int}), file)
    frame = (geopandas.read_parquet if format_name == "parquet" else geopandas.read_file)(path)
    assert list(frame.tag) == [7, 7]
    assert list(frame.geometry.isna()) == [False, True]
