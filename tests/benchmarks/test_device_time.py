"""Device time, on a GPU and over a model of its queue."""

from unittest.mock import Mock

import pytest
import torch

from dsv3_tools.benchmarks import device_time, measure, report
from dsv3_tools.benchmarks.cases import Case


class Queue:
    """A host's clock, and the time at which its GPU will have done all that is queued."""

    host = done = 0.0

    def launch(self, host, device):
        self.host += host
        self.done = max(self.done, self.host) + device

    def wait(self):
        self.host = max(self.host, self.done)

    def event(self, enable_timing):
        event = Mock(query=lambda: event.time <= self.host, synchronize=self.wait)
        event.record = lambda: setattr(event, "time", max(self.done, self.host))
        event.elapsed_time = lambda end: 1e3 * (end.time - event.time)
        return event


@pytest.mark.parametrize(
    ("host", "device", "waits", "expected"),
    [(2e-3, 1e-4, False, 1e-4), (1e-3, 0.3, False, 0.3), (1e-3, 1e-3, True, None)],
    ids=["bound by the host", "bound by the device", "waits for the device"],
)
def test_the_hosts_time_is_never_given_as_the_devices(monkeypatch, host, device, waits, expected):
    queue = Queue()
    filler = Mock(zero_=lambda: queue.launch(5e-6, 3.5e-4))
    monkeypatch.setattr(torch, "empty", lambda *_, **__: filler)
    monkeypatch.setattr(torch.cuda, "Event", queue.event)

    def run():
        queue.launch(host, device)
        if waits:
            queue.wait()

    assert device_time.device_seconds(run, max(host, device)) == pytest.approx(expected)


def test_a_gpus_rows_and_table_have_it_beside_wall_time(monkeypatch, capsys):
    for name, value in ("_seconds", 0.5), ("device_seconds", 0.125), ("_peak_bytes", 0):
        monkeypatch.setattr(measure, name, Mock(return_value=value))
    case = Case("a", dict.fromkeys(["ours", "eager"], lambda: [torch.ones(1)]), torch.float32)
    for device, expected in ("cuda", 125), ("cpu", None):
        row = measure.measure(case, torch.device(device), 2)[0]
        assert (row["median_ms"], row["device_ms"]) == (500, expected)
        row |= dict.fromkeys(["suite", "model", "dtype", "backend", "threads"], "x")
        rows = [row | {"device": device}]
        report.show({"hardware": "", "versions": {}, "peaks": {}, "notes": [], "results": rows})
        table = capsys.readouterr().out
        assert ("device ms" in table) == ("125.000" in table) == (device == "cuda")


@pytest.mark.gpu
def test_a_call_that_waits_for_a_real_gpu_has_none():
    x = torch.ones(2**20, device="cuda")
    x.sum().item()
    assert device_time.device_seconds(lambda: x.sum().item(), 0.01) is None
    assert device_time.device_seconds(x.sum, 0.04) is not None
