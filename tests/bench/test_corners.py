"""benchmarks/corners.py, on the CPU with a made-up clock."""

import pickle
from functools import partial

import pytest
import torch
from torch import nn

from benchmarks import corner_cases, corners, gpu_time
from benchmarks.corner_cases import GROUPS, VIEWS, Subject
from fp8linear.bench import timing

LAYER = Subject("layer", partial(nn.Linear, 128, 64, False), 128, [(3,)])


@pytest.fixture
def measure(monkeypatch):
    """Ours takes a microsecond for each token, and the 16-bit call two."""
    turns = []

    def microseconds(calls, x):
        turns.append(calls[-1](x))
        return 2.0 if len(turns) % 2 else float(turns[-1].shape[:-1].numel())

    monkeypatch.setattr(corners, "DEVICE", "cpu")
    monkeypatch.setattr(timing, "microseconds", microseconds)
    monkeypatch.setattr(timing, "copies_needed", lambda *_: 2)
    monkeypatch.setattr(corners, "eager_microseconds", lambda calls, x, on_gpu: on_gpu)
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    return lambda *subjects: list(corners.prepare(subjects, "fp8-block", None, False))


def test_each_interface_runs_in_8_bits_beside_the_same_call_in_16(measure):
    found = measure(
        *(LAYER._replace(interface=each) for each in ("compile", "matmul", "matmul of codes", "matmul of a transpose")),
        LAYER._replace(batches=[(2, 3)], views=list(VIEWS), dtype=torch.float16),
        corner_cases._diffusion("a toy", 128, 2, (2, 5)),
        corner_cases._bert("a toy", 128, (2, 5)),
        LAYER._replace(build=partial(nn.TransformerEncoderLayer, 128, 2, 128, batch_first=True), batches=[(2, 5)]),
    )
    assert [corner.failure for corner in found] == [""] * (7 + len(VIEWS))
    assert all(1e-3 < corner.difference < 0.06 for corner in found)


def test_the_worst_comes_first_and_a_failure_stops_no_other_case(measure, capsys):
    corners.report(measure(LAYER._replace(width=5), LAYER._replace(batches=[(1,), (8,), (4,)])))
    failure, _, _, _, *rows = capsys.readouterr().out.strip().splitlines()
    assert failure.startswith("FAILED layer on 3: RuntimeError")
    assert [row.split("|")[3].strip() for row in rows] == ["0.25×", "0.50×", "2.00×"]


def test_a_view_changes_only_the_layout_and_each_group_can_be_sent_to_its_process():
    x = torch.randn(2, 3, 8)
    assert all(torch.equal(view(x), x) and view(x).is_contiguous() == (not name) for name, view in VIEWS.items())
    assert pickle.loads(pickle.dumps(GROUPS)).keys() == GROUPS.keys()


def test_kernels_that_overlap_count_once_and_idle_time_not_at_all():
    spans = [("b", 2000, 5000), ("a", 1000, 4000), ("a", 9000, 10_000)]
    assert gpu_time.by_kernel(spans) == [("a", 2, 4.0), ("b", 1, 1.0)]


def test_a_long_kernel_keeps_the_time_around_a_short_one_on_another_stream():
    assert gpu_time.by_kernel([("long", 0, 9000), ("short", 6000, 8000)]) == [("long", 1, 7.0), ("short", 1, 2.0)]
