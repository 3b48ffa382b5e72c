"""Prometheus's configuration and alerts, as promtool sees them."""

import re
import subprocess
from pathlib import Path

import httpx
import yaml

from feedline_server import embedded
from tests.support.programs import require

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "docker/prometheus"
GROUPS = yaml.safe_load((FOLDER / "alerts.yaml").read_text())["groups"]
RULES = [rule for group in GROUPS for rule in group["rules"]]


def promtool(*arguments):
    subprocess.run([require("promtool"), *arguments], cwd=FOLDER, check=True)


def test_the_configuration_and_the_rules_are_valid():
    promtool("check", "config", "--syntax-only", "prometheus.yaml")  # The secrets are not here.
    promtool("check", "rules", "--lint-fatal", "alerts.yaml")


def test_the_alerts_fire_when_they_should():
    promtool("test", "rules", "alerts_test.yaml")


def test_every_alert_is_tested_both_firing_and_quiet_and_is_in_the_manual():
    alerts = {rule["alert"] for rule in RULES if "alert" in rule}
    tests = yaml.safe_load((FOLDER / "alerts_test.yaml").read_text())["tests"]
    checks = [check for test in tests for check in test["alert_rule_test"]]
    assert {check["alertname"] for check in checks if check["exp_alerts"]} == alerts
    assert {check["alertname"] for check in checks if not check["exp_alerts"]} == alerts
    assert set(re.findall(r"`(Feedline\w+)`", (ROOT / "docs/monitoring.md").read_text())) == alerts


def test_the_alerts_use_only_metrics_that_a_server_has(tmp_path):
    with embedded(cache=tmp_path) as server:
        offered = re.findall(r"# TYPE (\w+)", httpx.get(f"{server.url}/metrics").text)
    used = re.findall(r"\b(?:feedline|process)_\w+", " ".join(rule["expr"] for rule in RULES))
    assert used
    assert set(used) <= set(offered)
