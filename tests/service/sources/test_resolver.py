import json
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import numpy as np
import pystac
import pytest

from hsgdet.model.imagery.errors import ImageError
from hsgdet.model.imagery.options import ReadOptions
from hsgdet.service.sources.resolver import SourceResolver
from tests.support.doubles import make_image
from tests.support.http_server import run_http_server
from tests.support.rasters import UTM, convert_tiff, encode_tiff, make_stac_item, make_vrt

BASE_TIFF = encode_tiff(make_image(), **UTM)


@pytest.fixture
def server():
    with run_http_server() as server:
        server.routes["/a.tif"] = BASE_TIFF
        yield server


@pytest.fixture
def resolver():
    with SourceResolver(None, 10**9) as resolver:
        yield resolver


def read_corner(source):
    with source.open(ReadOptions(), 10**9) as scene:
        return scene.read((0, 0, 256, 256), 256, 256).pixels


@pytest.mark.parametrize("supports_ranges", [True, False])
def test_cog_is_read_in_parts_if_the_server_allows(server, resolver, supports_ranges):
    pixels = make_image(1500, 1500)
    cog = convert_tiff(encode_tiff(pixels, **UTM), "COG", blocksize=256, compress="none")
    server.routes["/cog.tif"], server.supports_ranges = cog, supports_ranges
    [source] = resolver.resolve(f"{server.url}/cog.tif?signature=secret")
    with ThreadPoolExecutor() as pool:
        np.testing.assert_array_equal(pool.submit(read_corner, source).result(), pixels[:256, :256])
    assert (server.sent_byte_count < len(cog) / 3) == supports_ranges
    assert source.name == f"{server.url}/cog.tif"
    assert source.digest == resolver.resolve(f"{server.url}/cog.tif?signature=other")[0].digest


def test_server_failure_during_a_read_is_an_error(server, resolver):
    server.routes["/a.tif"] = encode_tiff(make_image(1000, 1000), **UTM)
    [source] = resolver.resolve(f"{server.url}/a.tif")
    server.routes.clear()
    with pytest.raises(ImageError, match="cut short"):
        read_corner(source)


def test_remote_document_cannot_reference_a_local_file(server, resolver, tmp_path):
    (path := tmp_path / "a.tif").write_bytes(BASE_TIFF)
    server.routes["/a.vrt"] = make_vrt(path)
    server.routes["/item"] = json.dumps(make_stac_item(visual=path.as_uri())).encode()
    with pytest.raises(ImageError, match="not a JPEG"):
        read_corner(resolver.resolve(f"{server.url}/a.vrt")[0])
    with pytest.raises(ImageError, match="not HTTP"):
        resolver.resolve(f"{server.url}/item")


def test_stac_search_is_followed_to_its_last_page(server, resolver):
    for page, links in ((1, [{"rel": "next", "href": "page2"}]), (2, [])):
        features = [make_stac_item(f"2021-06-0{page}T12:00:00+02:00", visual="a.tif")]
        document = {"type": "FeatureCollection", "features": features, "links": links}
        server.routes[f"/page{page}"] = json.dumps(document).encode()
    times = [source.acquired_at for source in resolver.resolve(f"{server.url}/page1")]
    assert times == [datetime(2021, 6, day, 10, tzinfo=UTC) for day in (1, 2)]


def test_pystac_item_resolves_assets_against_its_own_location(resolver, tmp_path):
    (tmp_path / "a.tif").write_bytes(BASE_TIFF)
    (tmp_path / "item.json").write_text(json.dumps(make_stac_item(data="./a.tif")))
    [source] = resolver.resolve(pystac.Item.from_file(tmp_path / "item.json"))
    np.testing.assert_array_equal(read_corner(source), make_image())


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{", "not valid JSON"),
        ('{"type": "Feature"}', "not a STAC item"),
        (json.dumps(make_stac_item(vv="a.tif", vh="b.tif")), "among vv, vh"),
    ],
)
def test_invalid_stac_file_is_named_with_the_cause(resolver, tmp_path, text, cause):
    (tmp_path / "item.json").write_text(text)
    with pytest.raises(ImageError, match=f"item.json: .*{cause}"):
        resolver.resolve(tmp_path / "item.json")


def test_vrt_names_its_missing_file(resolver, tmp_path):
    (tmp_path / "a.vrt").write_bytes(make_vrt("moved.tif"))
    with pytest.raises(ImageError, match=r"missing file: .*moved\.tif"):
        read_corner(resolver.resolve(tmp_path / "a.vrt")[0])


def test_vrt_digest_follows_the_content_of_its_files(resolver, tmp_path):
    (tmp_path / "a.vrt").write_bytes(make_vrt("a.tif"))
    digests = set()
    for seed in range(2):
        (tmp_path / "a.tif").write_bytes(encode_tiff(make_image(seed=seed), **UTM))
        digests.add(resolver.resolve(tmp_path / "a.vrt")[0].digest)
    assert len(digests) == 2
