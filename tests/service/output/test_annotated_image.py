import io

import numpy as np
from PIL import Image

from tests.support.doubles import encode_image, make_image, open_block_service


def test_captions_are_centred_and_do_not_overlap(files, tmp_path):
    def find_caption_pixels(blocks):
        """Return the (y, x) of the captions' black outlines."""
        image = encode_image(make_image(blocks=blocks))
        content = client.post("/detect?format=png&learn=false", content=image).content
        return np.argwhere(np.asarray(Image.open(io.BytesIO(content))).max(axis=2) < 30)

    with open_block_service(files, data_dir=tmp_path) as (client, _):
        y, x = find_caption_pixels([(20, 100, 220, 140)]).T
        assert y.max() <= 100 and abs(x.min() + x.max() - 240) < 6
        y, _ = find_caption_pixels([(100, 100, 112, 140), (120, 100, 132, 140)]).T
        assert (y <= 100).sum() > 100 and (y >= 140).sum() > 100
        _, edge_x = find_caption_pixels([(240, 100, 252, 140)]).T
        assert abs(np.ptp(edge_x) - np.ptp(x)) <= 1
