import os
import subprocess
import sys

import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.redis import RedisServer
from tidegate import Limiter
from tidegate.metrics.prometheus import instrument


@pytest.fixture
def registry(monkeypatch):
    monkeypatch.delenv("PROMETHEUS_MULTIPROC_DIR", raising=False)
    registry = CollectorRegistry()
    instrument(registry)
    stop = instrument(registry)
    yield registry
    stop()


def decisions(registry, rule, outcome, degraded="false"):
    labels = {"rule": rule, "outcome": outcome, "degraded": degraded}
    return registry.get_sample_value("tidegate_decisions_total", labels)


def test_decisions_are_counted_once_by_rule_and_outcome_and_never_by_key(registry):
    strict, trial = Limiter('say "when"', "2/hour"), Limiter("trial", "1/hour", shadow=True)
    for _ in range(5):
        strict.hit("secret-key")
        trial.hit("secret-key")
    strict.peek("secret-key")
    assert decisions(registry, strict.name, "allowed") == 2
    assert decisions(registry, strict.name, "refused") == 3
    assert decisions(registry, "trial", "would_refuse") == 4
    assert b"secret-key" not in generate_latest(registry)


def test_store_latency_and_outages(registry):
    with RedisServer() as server:
        limiter = Limiter("remote", "9/hour", store=server.url, on_outage="deny")
        store = {"store": limiter.store.location}
        limiter.hit("a")
        assert registry.get_sample_value("tidegate_store_duration_seconds_count", store) >= 1
        assert registry.get_sample_value("tidegate_store_duration_seconds_sum", store) > 0
        assert registry.get_sample_value("tidegate_store_outages_total", store) == 0
    limiter.hit("a")
    limiter.hit("a")
    assert registry.get_sample_value("tidegate_store_outages_total", store) == 1
    assert decisions(registry, "remote", "unavailable", degraded="true") == 2


# A worker hits before the fork too, and then three generations of four workers come and go.
SERVER = """
import os
import prometheus_client as prometheus
from prometheus_client.multiprocess import MultiProcessCollector
from tidegate import Limiter
from tidegate.metrics.prometheus import instrument
from tidegate.metrics.worker_files import server_directory

instrument()
limiter = Limiter("api", "1000/day", store="memory://")
limiter.hit("a")
for generation in range(3):
    for worker in range(4):
        if not os.fork():
            for _ in range(100):
                limiter.hit("a")
            os._exit(0)
    for worker in range(4):
        os.wait()
if directory := os.environ.get("PROMETHEUS_MULTIPROC_DIR"):
    MultiProcessCollector(prometheus.REGISTRY)
assert len(os.listdir(directory or server_directory())) <= 5
print(prometheus.generate_latest().decode())
"""


def totals_of_one_run(environment):
    command = [sys.executable, "-c", SERVER]
    text = subprocess.check_output(command, env=environment, text=True, start_new_session=True)
    samples = [s for family in text_string_to_metric_families(text) for s in family.samples]
    return [sample.value for sample in samples if sample.name == "tidegate_decisions_total"]


def test_workers_add_up_with_nothing_configured_and_a_restart_begins_at_zero(registry):
    assert totals_of_one_run(os.environ) == [1201]
    assert totals_of_one_run(os.environ) == [1201]


def test_an_apps_own_multiprocess_collector_sees_them(tmp_path):
    assert totals_of_one_run({**os.environ, "PROMETHEUS_MULTIPROC_DIR": str(tmp_path)}) == [1201]
