"""Checks that run before a route: access, body size and query parameter names."""

from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import APIRouter, HTTPException, Request, Response, params
from fastapi.dependencies.utils import get_flat_params
from fastapi.routing import APIRoute

from hsgdet.service.api.auth import Permission
from hsgdet.service.api.uploads import LimitedRequest

MAX_JSON_BYTES = 2**20
_DETECTION_PATHS = {"/detect", "/preview", "/jobs"}
_READ_ONLY_POST_PATHS = {"/detections/counts"}


class GuardedRoute(APIRoute):
    """Checks access and size itself, since a dependency would run after the body is read."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        write_permission = Permission.DETECT if self.path in _DETECTION_PATHS else Permission.EDIT
        is_read_only = self.methods == {"GET"} or self.path in _READ_ONLY_POST_PATHS
        required = Permission.READ if is_read_only else write_permission

        async def handle_guarded(request: Request) -> Response:
            request.app.state.check_access(request, required)
            if self.body_field:
                request = LimitedRequest(request, MAX_JSON_BYTES)
                await request.body()  # FastAPI would turn errors raised here into a generic 400
            return await handle(request)

        return handle_guarded


def create_guarded_router(prefix: str = "") -> APIRouter:
    return APIRouter(prefix=prefix, route_class=GuardedRoute)


async def reject_unknown_parameters(request: Request) -> None:
    """Respond with 422 to a query parameter that the route and its dependencies do not declare."""
    if not request.query_params:
        return
    # The fields of a query model have a plain FieldInfo, not `params.Query`.
    declared_names = {
        field.alias
        for field in get_flat_params(request.scope["route"].dependant)
        if not isinstance(field.field_info, params.Path | params.Header | params.Cookie)
    }
    if unknown_names := sorted(request.query_params.keys() - declared_names):
        raise HTTPException(
            422,
            f"{', '.join(unknown_names)}: unknown query parameter; "
            f"this route takes {', '.join(sorted(declared_names)) or 'none'}",
        )
