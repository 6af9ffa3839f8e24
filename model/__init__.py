"""Networks, runtimes, taxonomy, naming, training and evaluation."""

import os

# Both libraries send telemetry by default, and read these variables at import time.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

# The hub's HTTP client raises OverflowError for a connection timeout over 2**31 ms.
if (_timeout := os.environ.get("HF_HUB_ETAG_TIMEOUT", "")).isdecimal():
    os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(int(_timeout), 2**31 // 1000))
