"""Encoders for the image formats and layouts that the reader supports."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import rasterio
import rasterio.shutil
from PIL import Image
from rasterio import Affine
from rasterio.enums import ColorInterp

from tests.support.doubles import encode_image

R, G, B, A = ColorInterp.red, ColorInterp.green, ColorInterp.blue, ColorInterp.alpha
UTM = {"crs": "EPSG:32633", "transform": Affine(0.5, 0, 500_000, 0, -0.5, 4_000_000)}


def encode_tiff(pixels, tags=None, descriptions=None, metadata=None, **options):
    height, width, count = pixels.shape
    layout = {"width": width, "height": height, "count": count, "dtype": pixels.dtype}
    with rasterio.MemoryFile() as file:
        with file.open(driver="GTiff", **layout, **options) as dataset:
            if tags:
                dataset.colorinterp = tags
            if descriptions:
                dataset.descriptions = descriptions
            dataset.update_tags(**metadata or {})
            dataset.write(pixels.transpose(2, 0, 1))
        return file.read()


def _encode_rotated_jpeg(pixels):
    exif = Image.Exif()
    exif[0x0112] = 6
    return encode_image(np.rot90(pixels), "JPEG", quality=95, exif=exif)


IMAGE_ENCODERS = {
    "png": encode_image,
    "jpeg": lambda p: encode_image(p, "JPEG", quality=95),
    "progressive jpeg": lambda p: encode_image(p, "JPEG", quality=95, progressive=True),
    "jpeg with a trailer": lambda p: encode_image(p, "JPEG", quality=95) + b"camera notes",
    "turned jpeg": _encode_rotated_jpeg,
    "cmyk jpeg": lambda p: encode_image(Image.fromarray(p).convert("CMYK"), "JPEG", quality=95),
    "cmyk tiff": lambda p: encode_image(Image.fromarray(p).convert("CMYK"), "TIFF"),
    "palette png": lambda p: encode_image(Image.fromarray(p).quantize(256)),
    "palette tiff": lambda p: encode_image(Image.fromarray(p).quantize(256), "TIFF"),
    "opaque alpha": lambda p: encode_image(Image.fromarray(p).convert("RGBA")),
    "webp": lambda p: encode_image(p, "WEBP", lossless=True),
    "bmp": lambda p: encode_image(p, "BMP"),
    "jpeg 2000": lambda p: encode_image(p, "JPEG2000"),
    "striped tiff": encode_tiff,
    "bigtiff": lambda p: encode_tiff(p, bigtiff="yes", tiled=True, compress="lzw"),
    "ycbcr tiff": lambda p: encode_tiff(p, compress="jpeg", photometric="ycbcr", jpeg_quality=95),
    "bgr tags": lambda p: encode_tiff(p[..., ::-1], [B, G, R]),
    "11 bits": lambda p: encode_tiff(p.astype("u2") * 8),
    "signed": lambda p: encode_tiff(p.astype("i2") * 40, nodata=-9999),
    "float": lambda p: encode_tiff(p.astype("f") / 255, nodata=np.nan),
    "infrared tagged as alpha": lambda p: encode_tiff(
        np.dstack([p, p[..., 1] * (p[..., 0] < 200)]), [R, G, B, A]
    ),
    "eight bands": lambda p: encode_tiff(p[..., [1, 2, 1, 1, 0, 1, 1, 1]]),
}


def cut_tiles(pixels, side, buffer=0, **options):
    """Return GeoTIFFs that tile `pixels` at `UTM`, by name."""
    return {
        f"{top:04}_{left:04}.tif": encode_tiff(
            pixels[top : top + side + buffer, left : left + side + buffer],
            crs=UTM["crs"],
            transform=Affine(0.5, 0, 500_000 + left / 2, 0, -0.5, 4_000_000 - top / 2),
            **options,
        )
        for top in range(0, len(pixels), side)
        for left in range(0, pixels.shape[1], side)
    }


def convert_tiff(content, driver, **options):
    with (
        rasterio.MemoryFile(content) as source,
        source.open() as dataset,
        TemporaryDirectory() as directory,
    ):
        path = Path(directory, f"image.{driver.lower()}")
        rasterio.shutil.copy(dataset, path, driver=driver, **options)
        return path.read_bytes()


def make_vrt(filename):
    """A VRT of a 256 px RGB file beside it, at `UTM`."""
    bands = "".join(
        f'<VRTRasterBand dataType="Byte"><ColorInterp>{colour}</ColorInterp><SimpleSource>'
        f'<SourceFilename relativeToVRT="1">{filename}</SourceFilename>'
        f"<SourceBand>{band}</SourceBand></SimpleSource></VRTRasterBand>"
        for band, colour in enumerate(["Red", "Green", "Blue"], 1)
    )
    return (
        f'<VRTDataset rasterXSize="256" rasterYSize="256"><SRS>{UTM["crs"]}</SRS>'
        f"<GeoTransform>500000, 0.5, 0, 4000000, 0, -0.5</GeoTransform>{bands}</VRTDataset>"
    ).encode()


def make_stac_item(datetime="2021-06-05T10:30:00Z", **assets):
    """Each asset is its href, or its whole JSON object."""
    return {
        "type": "Feature",
        "stac_version": "1.0.0",
        "id": "item",
        "geometry": None,
        "properties": {"datetime": datetime},
        "links": [],
        "assets": {key: {"href": a} if isinstance(a, str) else a for key, a in assets.items()},
    }
