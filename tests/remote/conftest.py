import os
import time
from types import SimpleNamespace

import pytest

from tests.http_server import Server


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or name in ("MODELFMT_TIMEOUT", "HF_TOKEN"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("no_proxy", "*")  # nor a proxy from the system's settings


@pytest.fixture
def server():
    with Server() as running:
        yield running


@pytest.fixture
def other_server():
    with Server() as running:
        yield running


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    """The seconds that retries would have slept."""
    seconds = []
    clock = SimpleNamespace(sleep=seconds.append, time=time.time)
    monkeypatch.setattr("urllib3.util.retry.time", clock)
    return seconds
