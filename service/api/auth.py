"""Authorization by API key or, if no key is set, by same-origin loopback access."""

import ipaddress
import secrets
from collections.abc import Callable
from enum import IntEnum
from hashlib import sha256
from urllib.parse import urlsplit

from fastapi import HTTPException, Request, status

from hsgdet.service.settings import Settings


class Permission(IntEnum):
    """Each level includes the lower levels."""

    READ = 1
    DETECT = 2
    EDIT = 3


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def build_access_check(settings: Settings) -> Callable[[Request, Permission], None]:
    """Return a function that raises HTTPException unless a request has the given permission."""
    if not settings.api_key:
        return lambda request, _: _check_local(request)
    keys = {Permission.READ: settings.read_keys, Permission.DETECT: settings.detect_keys}
    # Digests have equal lengths, so comparison time leaks nothing about a key.
    digests = [
        (sha256(key.get_secret_value().encode()).digest(), permission)
        for permission, permission_keys in (keys | {Permission.EDIT: [settings.api_key]}).items()
        for key in permission_keys
    ]

    def check_access(request: Request, required: Permission) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        request_digest = sha256(key.strip().encode("latin-1")).digest()
        permissions = [
            permission
            for digest, permission in digests
            if secrets.compare_digest(request_digest, digest)
        ]
        if not (permissions and scheme.lower() == "bearer"):
            detail = "send the API key as 'Authorization: Bearer KEY'"
            challenge = {"WWW-Authenticate": "Bearer"}
            raise HTTPException(status.HTTP_401_UNAUTHORIZED, detail, challenge)
        if max(permissions) < required:
            allowed = "read" if max(permissions) == Permission.READ else "read and detect"
            raise HTTPException(status.HTTP_403_FORBIDDEN, f"this key may only {allowed}")

    return check_access


def _check_local(request: Request) -> None:
    """Reject cross-site requests and DNS rebinding, by which a web page can reach loopback."""
    headers = request.headers
    own_origin = f"{request.scope['scheme']}://{headers.get('host', 'localhost')}"
    if (
        not is_loopback(_parse_host(own_origin))
        or headers.get("origin", own_origin) != own_origin
        # An <img> or a <script> sends no Origin.
        or headers.get("sec-fetch-site") in ("cross-site", "same-site")
    ):
        detail = "with no HSGDET_API_KEY set, only same-origin requests to localhost are allowed"
        raise HTTPException(status.HTTP_403_FORBIDDEN, detail)


def _parse_host(origin: str) -> str:
    try:
        return urlsplit(origin).hostname or ""
    except ValueError:
        return ""
