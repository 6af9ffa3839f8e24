"""Estimate from a file's header how much memory reading it takes."""

import struct

import numpy as np
from rasterio import DatasetReader

from hsgdet.model.imagery.file_content import FileContent, get_content_size, read_content_head
from hsgdet.model.imagery.jpeg import measure_coefficient_bytes

BLOCK_CACHE_BYTES = 256 * 2**20
MAX_DUPLICATED_COEFFICIENT_BYTES = 2**26
"""GDAL reads a JPEG at reduced scale with a second decoder, which is disabled above this size."""
_WINDOW_PIXELS = 1280**2
_WINDOW_BYTES_PER_PIXEL = 28  # the float32 stretch, the masks, and the RGB slices in flight
_PNG_INTERLACE_OFFSET = 28
_JPEG_2000_START = b"\xff\x4f\xff\x51"
_JPEG_2000_HEADER_BYTES = 2**20
_JPEG_2000_BYTES_PER_SAMPLE = 4
_WEBP_BYTES_PER_PIXEL = 8  # libwebp's ARGB buffer and GDAL's copy


def estimate_read_bytes(dataset: DatasetReader, content: FileContent) -> int:
    """Return the peak bytes of the decoder, the block cache and the window being converted."""
    pixel_count = dataset.width * dataset.height
    sample_bytes = np.dtype(dataset.dtypes[0]).itemsize
    window_bytes = min(pixel_count, _WINDOW_PIXELS) * (_WINDOW_BYTES_PER_PIXEL + 6 * sample_bytes)
    cache_bytes = min(pixel_count * get_pixel_bytes(dataset), BLOCK_CACHE_BYTES)
    return estimate_decoder_bytes(dataset, content) + cache_bytes + window_bytes


def measure_block_bytes(dataset: DatasetReader) -> int:
    """Return the decoded size of one tile or strip, with all its bands."""
    rows, columns = dataset.block_shapes[0]
    return int(rows * columns * get_pixel_bytes(dataset))


def estimate_decoder_bytes(dataset: DatasetReader, content: FileContent) -> int:
    """Return the bytes that the decoder holds, however small the window that is read."""
    pixel_count = dataset.width * dataset.height
    image_bytes = int(pixel_count * get_pixel_bytes(dataset))
    match dataset.driver:
        case "JPEG":
            coefficient_bytes = measure_coefficient_bytes(content)
            has_second_decoder = coefficient_bytes <= MAX_DUPLICATED_COEFFICIENT_BYTES
            return coefficient_bytes * (2 if has_second_decoder else 1)
        case "PNG":
            is_interlaced = read_content_head(content, _PNG_INTERLACE_OFFSET + 1)[-1]
            return image_bytes if is_interlaced else 0
        case "WEBP":
            return get_content_size(content) + int(pixel_count) * _WEBP_BYTES_PER_PIXEL
        case "BMP":  # run-length encoding, which has one band, is decoded whole
            return get_content_size(content) + image_bytes if dataset.count == 1 else 0
        case "JP2OpenJPEG":
            return _estimate_jpeg_2000_bytes(dataset, content)
        case "NITF" if dataset.tags(ns="IMAGE_STRUCTURE").get("COMPRESSION") == "JPEG2000":
            return _estimate_jpeg_2000_bytes(dataset, content)
        case "NITF" if dataset.tags(ns="IMAGE_STRUCTURE").get("COMPRESSION") == "JPEG":
            is_one_block = dataset.block_shapes[0][1] >= dataset.width
            return 2 * (image_bytes if is_one_block else measure_block_bytes(dataset))
        case "GTiff" if _is_one_compressed_strip(dataset):
            return get_content_size(content) + 2 * image_bytes
    # The compressed block, the decoded block, and its copy in the cache.
    block_bytes = measure_block_bytes(dataset)
    return min(get_content_size(content), block_bytes) + 2 * block_bytes


def get_pixel_bytes(dataset: DatasetReader) -> int:
    return int(dataset.count * np.dtype(dataset.dtypes[0]).itemsize)


def _is_one_compressed_strip(dataset: DatasetReader) -> bool:
    """GDAL presents a large 8-bit strip as blocks of one row, of which only the first has data."""
    return (
        dataset.block_shapes[0][0] == 1
        and dataset.height > 1
        and "COMPRESSION" in dataset.tags(ns="IMAGE_STRUCTURE")
        and dataset.get_tag_item("BLOCK_SIZE_0_0", "TIFF", 1) is not None
        and dataset.get_tag_item("BLOCK_SIZE_0_1", "TIFF", 1) is None
    )


def _estimate_jpeg_2000_bytes(dataset: DatasetReader, content: FileContent) -> int:
    """OpenJPEG holds one codestream tile, which is often the whole image."""
    _, _, size_segment = read_content_head(content, _JPEG_2000_HEADER_BYTES).partition(
        _JPEG_2000_START
    )
    width, height = dataset.width, dataset.height
    if len(size_segment) >= 28:
        tile_width, tile_height = struct.unpack_from(">II", size_segment, 20)
        width, height = min(width, tile_width), min(height, tile_height)
    return int(width * height * dataset.count * _JPEG_2000_BYTES_PER_SAMPLE)
