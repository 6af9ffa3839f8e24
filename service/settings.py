"""Every setting, read from `HSGDET_*` environment variables."""

import re
from pathlib import Path
from typing import Annotated, Any, Self
from urllib.parse import urlsplit

from platformdirs import user_cache_path
from pydantic import BeforeValidator, Field, HttpUrl, SecretStr, field_validator, model_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from hsgdet.model.postprocess import AttributeChoice, UnknownScore
from hsgdet.model.runtime.interface import Backend, Device, Precision
from hsgdet.service.webhooks.signing import decode_secret


def _split_list(values: object) -> object:
    return values.replace(",", " ").split() if isinstance(values, str) else values


_Keys = Annotated[list[SecretStr], NoDecode, BeforeValidator(_split_list)]
_Urls = Annotated[list[HttpUrl], NoDecode, BeforeValidator(_split_list)]

_BASE_MAP_ORIGIN = re.compile(r"https?://[A-Za-z0-9.-]+(:[0-9]+)?(?=/)")


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="HSGDET_", env_ignore_empty=True, hide_input_in_errors=True
    )

    host: str = "127.0.0.1"
    port: int = Field(8000, ge=1, le=65535)
    workers: int | None = Field(None, ge=1, le=256)
    api_key: SecretStr | None = None
    detect_keys: _Keys = []
    read_keys: _Keys = []
    url_prefixes: _Urls = []
    webhook_url: SecretStr | None = None
    webhook_secret: SecretStr | None = None
    base_map_url: str | None = Field(None, repr=False)
    base_map_attribution: str | None = None

    data_dir: Path = Path("hsgdet-data")
    database_url: SecretStr | None = None
    redis_url: SecretStr | None = None

    model: str = "default"
    device: Device = "auto"
    runtime: Backend | None = None
    precision: Precision = "auto"
    threads: int | None = Field(None, ge=1)
    unknown_score: UnknownScore = "hauf-objectness"
    attributes: AttributeChoice = "vsas"
    cache_dir: Path = Field(default_factory=lambda: user_cache_path("hsgdet"))

    max_batch: int | None = Field(None, ge=1)
    max_wait_ms: float = Field(2, ge=0)
    max_queue: int = Field(128, ge=1)
    max_body_bytes: int = Field(256 * 2**20, ge=1)
    max_pixels: int = Field(8192**2, ge=1)
    memory_budget_bytes: int = Field(3 * 2**29, ge=1)
    max_scene_bytes: int = Field(32 * 2**30, ge=1)
    max_scene_pixels: int = Field(200_000**2, ge=1)
    max_jobs: int = Field(32, ge=1)
    max_job_bytes: int = Field(64 * 2**30, ge=1)
    job_hours: float = Field(72, gt=0)
    max_files: int = Field(64, ge=1)
    max_collection_detections: int = Field(10_000_000, ge=1)
    max_imagery_bytes: int = Field(4 * 2**30, ge=0)

    ray_min_replicas: int = Field(1, ge=1)
    ray_max_replicas: int = Field(8, ge=1)

    cluster_size: int = Field(5, ge=2)
    cluster_similarity: float = Field(0.7, gt=0, lt=1)
    max_pending: int = Field(100_000, ge=1)
    max_buffer_bytes: int = Field(2**30, ge=1)
    max_waiting: int = Field(20_000, ge=1)
    max_crops: int = Field(50_000, ge=1)
    max_classes_a_day: int = Field(50, ge=0)
    settled_support: int = Field(64, ge=1)
    clip_crops_per_tile: float = Field(0.25, ge=0)
    large_clip: bool = True
    adapter_training: bool = True

    @field_validator("api_key")
    @classmethod
    def _strip_key(cls, key: SecretStr | None) -> SecretStr | None:
        """Strip whitespace: secret files often end in a newline, which is invalid in a header."""
        if key and not (key := SecretStr(key.get_secret_value().strip())):
            raise ValueError("HSGDET_API_KEY is blank")
        return key

    @field_validator("base_map_url")
    @classmethod
    def _check_base_map_url(cls, url: str | None) -> str | None:
        if url and not (
            _BASE_MAP_ORIGIN.match(url) and set(re.findall(r"\{(.*?)\}", url)) == {"x", "y", "z"}
        ):
            raise ValueError("HSGDET_BASE_MAP_URL must be like https://host/path/{z}/{x}/{y}.png")
        return url

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if (self.detect_keys or self.read_keys) and not self.api_key:
            raise ValueError("HSGDET_DETECT_KEYS and HSGDET_READ_KEYS need HSGDET_API_KEY too")
        if (self.database_url is None) != (self.redis_url is None):
            raise ValueError("set both HSGDET_DATABASE_URL and HSGDET_REDIS_URL, or neither")
        if (self.webhook_url is None) != (self.webhook_secret is None):
            raise ValueError("set both HSGDET_WEBHOOK_URL and HSGDET_WEBHOOK_SECRET, or neither")
        if self.webhook_url and self.webhook_secret:
            decode_secret(self.webhook_secret.get_secret_value())
            parts = urlsplit(self.webhook_url.get_secret_value().strip())
            if parts.scheme not in ("http", "https") or not parts.hostname:
                raise ValueError("HSGDET_WEBHOOK_URL must be an http:// or https:// URL")
        if self.ray_min_replicas > self.ray_max_replicas:
            raise ValueError("HSGDET_RAY_MIN_REPLICAS exceeds HSGDET_RAY_MAX_REPLICAS")
        return self

    @classmethod
    def from_overrides(cls, **overrides: Any) -> Self:  # noqa: ANN401 (pydantic validates them)
        """Read the environment. Each override that is not None takes precedence."""
        return cls(**{name: value for name, value in overrides.items() if value is not None})

    @property
    def is_embedded(self) -> bool:
        return self.database_url is None

    @property
    def base_map_origin(self) -> str | None:
        match = _BASE_MAP_ORIGIN.match(self.base_map_url or "")
        return match[0] if match else None

    def with_embedded_store(self, directory: Path) -> Self:
        return self.model_copy(
            update={"data_dir": directory, "database_url": None, "redis_url": None}
        )
