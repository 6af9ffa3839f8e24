import numpy as np

from hsgdet.model.imagery.decoding import decode_image
from hsgdet.service.inference.compression import compress_slice, decompress_slice


def test_noise_is_restored_exactly():
    pixels = np.random.default_rng(0).integers(0, 256, (40, 64, 3), np.uint8)[::-1]
    np.testing.assert_array_equal(decompress_slice(compress_slice(pixels)), pixels, strict=True)


def test_real_tile_shrinks_by_a_third_or_more(data):
    pixels = decode_image(data / "fair1m/images/1040.jpg")[:512, :512]
    assert len(compress_slice(pixels).data) < 2 / 3 * pixels.nbytes
