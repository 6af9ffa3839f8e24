"""Combine separate red, green and blue files into one image."""

import sys
from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree, SubElement

from rasterio.dtypes import dtype_rev, typename_fwd

from hsgdet.model.imagery.errors import ImageError
from hsgdet.model.imagery.source import ImageSource


def stack_bands(name: str, sources: Sequence[ImageSource], vrt_path: Path) -> ImageSource:
    """Write a VRT of the first band of three local `sources`, and return it as a source."""
    root, grids = Element("VRTDataset"), set()
    for source, colour in zip(sources, ("Red", "Green", "Blue"), strict=True):
        assert isinstance(source.content, Path)
        with source.inspect_dataset(sys.maxsize) as dataset:
            georeference = source.read_georeference(dataset)
            grids.add((dataset.shape, dataset.dtypes[0], dataset.transform))
            root.attrib = {"rasterXSize": str(dataset.width), "rasterYSize": str(dataset.height)}
            data_type = typename_fwd[dtype_rev[dataset.dtypes[0]]]
            band = SubElement(root, "VRTRasterBand", dataType=data_type)
            if dataset.nodata is not None:
                SubElement(band, "NoDataValue").text = repr(dataset.nodata)
        SubElement(band, "ColorInterp").text = colour
        filename = SubElement(SubElement(band, "SimpleSource"), "SourceFilename")
        filename.text = str(source.content.resolve())
    if len(grids) > 1:
        raise ImageError(f"{name}: its red, green and blue files have different grids or types")
    if georeference:
        coefficients = map(repr, georeference.transform.to_gdal())
        SubElement(root, "GeoTransform").text = ", ".join(coefficients)
        SubElement(root, "SRS").text = georeference.crs.to_wkt() if georeference.crs else None
    ElementTree(root).write(vrt_path, "utf-8")
    return ImageSource(name, vrt_path, sidecars=True)
