import numpy as np
import pytest
import shapely
from rasterio import Affine

from tests.support.catalog import JUNE, MAY, encode_scene, make_scene
from tests.support.rasters import UTM


@pytest.mark.parametrize("degrees", [0, 30])
def test_drawn_area_is_split_into_boxes_that_lie_inside_it(embedded_catalog, degrees):
    catalog, rotation = embedded_catalog, np.reshape(Affine.rotation(degrees), (3, 3))
    grid = UTM | {
        "transform": Affine(*np.dot(np.reshape(UTM["transform"], (3, 3)), rotation).flat[:6])
    }
    scenes = [
        encode_scene(make_scene([(x, 120)]), left, grid=grid) for x, left in ((230, 0), (6, 256))
    ]
    catalog.store(*scenes, datetime=MAY)
    results = catalog.store(*scenes, datetime=JUNE)
    centre = np.mean([result["detections"][0]["centre"] for result in results], axis=0)
    bbox = [*(centre - 2e-4), *(centre + 2e-4)]
    areas = catalog.query("/map/site/boxes", bbox=",".join(map(str, bbox)))
    assert sorted(area["image_id"] for area in areas) == [result["image_id"] for result in results]
    footprints = [
        catalog.post_json("/collections/site/labelled-areas", **area, label="ship")["footprint"]
        for area in areas
    ]
    marked, drawn = shapely.union_all(shapely.polygons(footprints)), shapely.box(*bbox)
    assert drawn.buffer(1e-8).covers(marked)
    assert marked.area > (0.4 if degrees else 0.85) * drawn.area
    assert catalog.client.get("/map/site/boxes?bbox=1,1,2,2").status_code == 422
