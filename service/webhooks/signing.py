"""Symmetric signatures of the Standard Webhooks specification."""

import base64
import hmac

_SECRET_PREFIX = "whsec_"


def decode_secret(secret: str) -> bytes:
    """Return the key: the base64 after `whsec_`, or else the text. Raises ValueError."""
    secret = secret.strip()
    encoded = secret.removeprefix(_SECRET_PREFIX)
    key = secret.encode()
    if encoded != secret:
        try:
            key = base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)
        except ValueError:
            raise ValueError("HSGDET_WEBHOOK_SECRET must be base64 after whsec_") from None
    if not key:
        raise ValueError("HSGDET_WEBHOOK_SECRET is blank")
    return key


def build_signed_headers(key: bytes, event_id: str, timestamp: int, body: bytes) -> dict[str, str]:
    digest = hmac.digest(key, f"{event_id}.{timestamp}.".encode() + body, "sha256")
    return {
        "content-type": "application/json",
        "webhook-id": event_id,
        "webhook-timestamp": str(timestamp),
        "webhook-signature": f"v1,{base64.b64encode(digest).decode()}",
    }
