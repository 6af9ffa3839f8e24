"""What the catalog's routes share: dependencies, paging and downloads."""

from typing import Annotated, Literal
from urllib.parse import quote

from fastapi import Depends, Path, Request, Response
from pydantic import AfterValidator, BaseModel, Field
from starlette.datastructures import URL

from hsgdet.graph_store.catalog.records import IDS_PER_BLOCK
from hsgdet.service.api.dependencies import build_state_getter
from hsgdet.service.catalog.options import CollectionName
from hsgdet.service.catalog.similarity import SimilaritySearch
from hsgdet.service.catalog.view import Catalog
from hsgdet.service.options import MAX_SQL_INTEGER

MAX_PAGE_SIZE = 10_000
_MAX_ID = (MAX_SQL_INTEGER + 1) * IDS_PER_BLOCK - 1

CurrentCatalog = Annotated[Catalog, Depends(build_state_getter("catalog"))]
CurrentSimilaritySearch = Annotated[SimilaritySearch, Depends(build_state_getter("similarity"))]
CollectionPath = Annotated[CollectionName, Path()]
DetectionIdPath = Annotated[int, Path(ge=0, lt=2**63)]
DownloadFormat = Literal["json", "geojson", "csv", "coco", "gpkg", "parquet"]
PageSize = Annotated[
    int,
    Field(ge=1, description=f"A value over {MAX_PAGE_SIZE} is reduced to that"),
    AfterValidator(lambda limit: min(limit, MAX_PAGE_SIZE)),
]


class PageOptions(BaseModel):
    limit: PageSize = 1000
    cursor: int | None = Field(None, ge=0, le=_MAX_ID, description="Set in the next page's URL")


def build_next_url(request: Request, cursor: int | None) -> str | None:
    return (
        None
        if cursor is None
        else str(build_request_url(request).include_query_params(cursor=cursor))
    )


def build_request_url(request: Request) -> URL:
    """Unlike `request.url`, keep the path percent-encoded: a collection's name may contain ?."""
    url = request.base_url.replace(path=quote(request.scope["path"]))
    return url.replace(query=request.scope["query_string"].decode("latin-1"))


def build_json_response(reply: BaseModel, *, exclude_unset: bool = False) -> Response:
    """Serialize `reply` without validating it a second time."""
    return Response(
        reply.model_dump_json(exclude_unset=exclude_unset), media_type="application/json"
    )
