"""One server with tokens, and one headless Chromium."""

import os

import pytest
from selenium import webdriver

from tests.support.programs import require
from tests.support.service import Service


class Guarded(Service):
    def rest(self, method, path, body=None):
        return super().rest(method, path, body, headers={"Authorization": "Bearer full"})


@pytest.fixture(scope="session")
def service(tmp_path_factory):
    env = os.environ | {"FEEDLINE_TOKEN": "full", "FEEDLINE_READER_TOKEN": "reader"}
    with Guarded(tmp_path_factory.mktemp("dashboard"), env=env) as server:
        yield server


@pytest.fixture(scope="session")
def browser():
    options = webdriver.ChromeOptions()
    options.binary_location = require("chromium")
    off = "gpu", "quic", "background-networking", "component-update", "sync", "dev-shm-usage"
    flags = ["headless", "no-first-run", "window-size=1280,1180", *(f"disable-{n}" for n in off)]
    flags.append("host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    for flag in flags + ["no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(f"--{flag}")
    # With the driver's path given, Selenium downloads nothing and sends no statistics.
    with webdriver.Chrome(options, webdriver.ChromeService(require("chromedriver"))) as driver:
        yield driver
