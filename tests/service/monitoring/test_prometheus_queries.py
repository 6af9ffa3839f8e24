"""The alert rules and the Grafana dashboard's expressions, evaluated by `promtool`."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.support.doubles import encode_image, make_tile, open_block_service

REPOSITORY = Path(__file__).parents[3]
ALERTS_FILE = REPOSITORY / "docker" / "monitoring" / "alerts.yml"
RULES = yaml.safe_load(ALERTS_FILE.read_text())["groups"][0]["rules"]
DASHBOARD = json.loads(ALERTS_FILE.with_name("grafana-dashboard.json").read_text())
[DOCUMENTED_CONFIG] = re.findall(
    r"```yaml\n(.*?)```", (REPOSITORY / "docs" / "monitoring.md").read_text("utf-8"), re.DOTALL
)
PROMETHEUS_DEFAULT_INTERVAL, GRAFANA_DEFAULT_INTERVAL = "1m", "15s"


def format_request_series(method, route, status):
    return f'hsgdet_request_seconds_count{{method="{method}",route="{route}",status="{status}"}}'


# Values are in promtool's notation, `start+increment x count`, at one sample per minute.
HEALTHY_SERIES = {
    'up{job="hsgdet",instance="a"}': "1x30",
    'up{job="hsgdet",instance="b"}': "1x30",
    "hsgdet_store_up": "1x30",
    "hsgdet_worker_up": "1x30",
    'hsgdet_cap_used{cap="pending"}': "10x30",
    'hsgdet_cap_limit{cap="pending"}': "100x30",
    'hsgdet_cap_used{cap="buffer_bytes"}': "10x30",
    'hsgdet_cap_limit{cap="buffer_bytes"}': "100x30",
    'hsgdet_cap_used{cap="crops"}': "100x30",
    'hsgdet_cap_limit{cap="crops"}': "100x30",
    'hsgdet_cap_dropped_total{cap="classes_a_day"}': "3x30",
    "hsgdet_requests_refused_total": "7x30",
    format_request_series("POST", "/detect", "2xx"): "0+10x30",
    format_request_series("POST", "/detect", "5xx"): "0+0.1x30",
    format_request_series("GET", "/readyz", "2xx"): "0+600x30",
    format_request_series("GET", "/stats", "2xx"): "0+600x30",
    format_request_series("GET", "/jobs", "2xx"): "0+600x30",
}
FAULTS = [
    (None, {}),
    ("HsgdetDown", {"hsgdet_store_up": "1x10"}),
    ("HsgdetInstanceDown", {'up{job="hsgdet",instance="b"}': "1x10 0x20"}),
    ("HsgdetStoreDown", {"hsgdet_store_up": "1x10 0x20", "hsgdet_worker_up": "1x10"}),
    ("HsgdetWorkerSilent", {"hsgdet_worker_up": "1x10 0x20"}),
    ("HsgdetBufferFilling", {'hsgdet_cap_used{cap="pending"}': "60x30"}),
    ("HsgdetBufferFilling", {'hsgdet_cap_used{cap="buffer_bytes"}': "60x30"}),
    ("HsgdetGroupsDropped", {'hsgdet_cap_dropped_total{cap="classes_a_day"}': "3x10 4x20"}),
    ("HsgdetRefusingRequests", {"hsgdet_requests_refused_total": "0+1x30"}),
    ("HsgdetServerErrors", {format_request_series("POST", "/detect", "5xx"): "0+2x30"}),
    ("HsgdetServerErrors", {format_request_series("POST", "/jobs", "5xx"): "0+1x30"}),
]


def run_promtool(*arguments):
    if not shutil.which("promtool"):
        pytest.skip("needs promtool, from the prometheus package")
    result = subprocess.run(["promtool", *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def assert_sample_values(directory, series, interval, expected_values):
    """Evaluate each expression at minute 20. A value of None expects an empty result."""
    test = {
        "interval": interval,
        "input_series": [{"series": name, "values": values} for name, values in series.items()],
        "promql_expr_test": [
            {
                "expr": expression,
                "eval_time": "20m",
                "exp_samples": [] if value is None else [{"labels": "{}", "value": value}],
            }
            for expression, value in expected_values.items()
        ],
    }
    path = directory / "test.yml"
    path.write_text(yaml.safe_dump({"rule_files": [str(ALERTS_FILE)], "tests": [test]}))
    run_promtool("test", "rules", path)


@pytest.mark.parametrize(("alert", "series"), FAULTS)
def test_fault_fires_only_its_alert(tmp_path, alert, series):
    expected_values = {
        f'count(ALERTS{{alertstate="firing",alertname="{name}"}})': 1 if name == alert else None
        for name in {rule["alert"] for rule in RULES}
    }
    assert_sample_values(tmp_path, HEALTHY_SERIES | series, "1m", expected_values)


def test_every_alert_has_a_fault():
    assert {alert for alert, _ in FAULTS if alert} == {rule["alert"] for rule in RULES}


def test_documented_configuration_is_valid(tmp_path):
    (tmp_path / "prometheus.yml").write_text(DOCUMENTED_CONFIG)
    run_promtool("check", "config", "--syntax-only", tmp_path / "prometheus.yml")


def parse_seconds(duration):
    return int(duration[:-1]) * {"s": 1, "m": 60}[duration[-1]]


def expand_rate_interval(target):
    """Use Grafana's lower bound: four times the query's minimum step, or the data source's."""
    seconds = 4 * parse_seconds(target.get("interval", GRAFANA_DEFAULT_INTERVAL))
    return target["expr"].replace("$__rate_interval", f"{seconds}s")


def build_increasing_series(metrics_text, interval):
    """Give each scraped series a sample per `interval`, with a gap at the evaluation time.

    Prometheus 2 includes both ends of a range, which real scrapes never coincide with.
    """
    sample_count = 20 * 60 // parse_seconds(interval) - 1
    series = {}
    for family in text_string_to_metric_families(metrics_text):
        for sample in family.samples:
            labels = ",".join(f'{name}="{value}"' for name, value in sample.labels.items())
            series[f"{sample.name}{{{labels}}}"] = f"1+{int(sample.value) + 1}x{sample_count}"
    return series


@pytest.fixture
def metrics_text(files, tmp_path):
    with open_block_service(files, data_dir=tmp_path) as (client, pipeline):
        client.post("/detect", content=encode_image(make_tile(0))).raise_for_status()
        pipeline.process_metrics.observe_request("POST", "/detect", 500, 1)
        return client.get("/metrics").text


def test_every_panel_has_data_at_the_documented_and_default_intervals(metrics_text, tmp_path):
    [scrape_config] = yaml.safe_load(DOCUMENTED_CONFIG)["scrape_configs"]
    targets = [target for panel in DASHBOARD["panels"] for target in panel["targets"]]
    expected_values = {f"group(({expand_rate_interval(target)}) >= 0)": 1 for target in targets}
    for interval in (scrape_config["scrape_interval"], PROMETHEUS_DEFAULT_INTERVAL):
        series = build_increasing_series(metrics_text, interval)
        assert_sample_values(tmp_path, series, interval, expected_values)


@pytest.mark.parametrize(("values", "expected"), [("2x19 3", 1), ("2x18 3 3", None)])
def test_annotation_marks_a_class_count_change_once(tmp_path, values, expected):
    [annotation] = DASHBOARD["annotations"]["list"]
    assert_sample_values(tmp_path, {"hsgdet_classes": values}, "1m", {annotation["expr"]: expected})


def test_alerts_use_exported_metrics(metrics_text):
    families = text_string_to_metric_families(metrics_text)
    exported_names = {sample.name for family in families for sample in family.samples}
    assert {n for rule in RULES for n in re.findall(r"hsgdet_\w+", rule["expr"])} <= exported_names
