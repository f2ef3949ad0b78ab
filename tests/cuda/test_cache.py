"""The compiler's cache under concurrent, damaged, full and unwritable conditions."""

import hashlib
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import fp8linear as fl
from fp8linear.cuda import compiler
from fp8linear.cuda.cache import cache_folder, read_entry, write_entry
from fp8linear.cuda.targets import Target
from fp8linear.kernels.quantizer import Quantizer

from ..support.forks import output_of
from ..support.oracle import FP8
from ..support.sass import needs_compiler

pytestmark = needs_compiler

SOURCE = Quantizer(Target("sm_90a", 0), torch.bfloat16, FP8, 256, 0).source

# Each worker is a fork, so the package is imported once. It builds a kernel, and on a GPU runs it too.
WORKERS = """
import hashlib, os, sys, torch, fp8linear as fl
from fp8linear.cuda import compiler
from fp8linear.cuda.targets import Target
from fp8linear.kernels.quantizer import Quantizer
device, count, user = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])

def work():
    if device == "cpu":
        cubin = compiler.build(Quantizer(Target("sm_90a", 0), torch.bfloat16, torch.float8_e4m3fn, 256, 0).source)
        return hashlib.sha256(cubin).hexdigest()
    if count > 1:  # one kernel is enough to race for
        return fl.quantize(torch.full((1, 128), 32 * 448.0).to(device), "fp8-block", block=(1, 128)).scales.item()
    codes, scales = torch.ones(128, 128).to(device, torch.float8_e4m3fn), torch.full((1, 1), 0.25).to(device)
    layer = fl.BlockFP8Linear.from_quantized(codes, scales)
    return layer(torch.ones(1, 128).to(device, torch.bfloat16)).cpu().unique().item()

for _ in range(count):
    if os.fork() == 0:
        if user and os.geteuid() == 0:
            cache = os.environ["FP8LINEAR_CACHE_DIR"]
            os.environ["FP8LINEAR_CACHE_DIR"] = cache + "-first"
            work()  # loads the libraries, which may lie where only root can read
            os.environ["FP8LINEAR_CACHE_DIR"] = cache
            compiler.compiled.clear()
            os.setuid(user)
        os.write(1, f"{work()} {len(compiler.compiled)}\\n".encode())
        os._exit(0)
sys.exit(any([os.wait()[1] for _ in range(count)]))
"""


def run_workers(cache, device, count, user=0):
    """Each worker's result, and how many kernels it compiled."""
    output = output_of(WORKERS, device, count, user, FP8LINEAR_CACHE_DIR=cache)
    results, compiled = zip(*(line.split() for line in output.splitlines()), strict=True)
    assert len(results) == count
    return set(results), sum(map(int, compiled))


def right_result(device):
    return hashlib.sha256(compiler.build(SOURCE)).hexdigest() if device == "cpu" else "32.0"


def test_workers_share_an_empty_cache_and_then_a_damaged_one(tmp_path, device):
    results, compiled = run_workers(tmp_path, device, 8)
    assert compiled > 0
    assert len(results) == 1
    assert results == {right_result(device)}
    assert not list(tmp_path.rglob("*.part"))
    for entry in tmp_path.rglob("*.bin"):
        entry.write_bytes(entry.read_bytes()[:1000])
    again, compiled = run_workers(tmp_path, device, 8)
    assert again == results
    assert compiled > 0


def test_a_second_start_compiles_nothing(tmp_path, device):
    results, compiled = run_workers(tmp_path, device, 1)
    assert compiled > 0
    assert run_workers(tmp_path, device, 1) == (results, 0)


def test_a_user_who_cannot_write_the_cache(tmp_path):
    cache = tmp_path / "read-only"
    cache.mkdir(mode=0o555)
    assert run_workers(cache, "cpu", 1, user=65534)[1] == 1
    assert not list(cache.iterdir())


def test_a_filled_cache_that_cannot_be_written_compiles_nothing():
    with tempfile.TemporaryDirectory() as folder:  # pytest's own are closed to other users
        cache = Path(folder, "cache")
        results, _ = run_workers(cache, "cpu", 1)
        for path in (Path(folder), cache, *cache.iterdir()):
            path.chmod(0o555)
        assert run_workers(cache, "cpu", 1, user=65534) == (results, 0)
        Path(folder).chmod(0o700)


def test_a_layer_runs_without_a_cache(tmp_path, device):
    (tmp_path / "file").touch()
    results, compiled = run_workers(tmp_path / "file" / "cache", device, 1)
    assert compiled > 0
    assert results == {right_result(device)}


def test_a_change_of_source_misses_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FP8LINEAR_CACHE_DIR", str(tmp_path))
    compiler.build(SOURCE)
    monkeypatch.setattr(compiler, "files_digest", lambda: "another release")
    compiler.build(SOURCE)
    assert len(list(tmp_path.iterdir())) == 2


def test_a_missing_compiler_says_what_to_install(monkeypatch):
    monkeypatch.setattr(compiler, "version", lambda: None)
    with pytest.raises(fl.Error, match="pip install cuda-bindings"):
        compiler.build(SOURCE)
    assert "pip install cuda-bindings" in fl.select_path("fp8-block", capability=(9, 0)).reason


def entry_in(folder, number):
    return folder / f"kernel-{number:032x}.bin"


def age(path, seconds):
    os.utime(path, (time.time() - seconds,) * 2)


def test_the_least_recently_used_entries_go(tmp_path, monkeypatch):
    monkeypatch.setenv("FP8LINEAR_CACHE_MB", "1")
    for number in range(3):
        write_entry(entry_in(tmp_path, number), bytes(300_000))
        age(entry_in(tmp_path, number), 100 - number)
    assert read_entry(entry_in(tmp_path, 0))
    write_entry(entry_in(tmp_path, 3), bytes(300_000))
    assert set(tmp_path.iterdir()) == {entry_in(tmp_path, number) for number in (0, 2, 3)}


def test_eviction_takes_abandoned_drafts_and_none_of_the_users_files(tmp_path, monkeypatch):
    monkeypatch.setenv("FP8LINEAR_CACHE_MB", "0")
    abandoned, live = (entry_in(tmp_path, number).with_suffix(f".{'a' * 32}.part") for number in range(2))
    users = {tmp_path / "pytorch_model-00001-of-00002.bin", tmp_path / "download.part"}
    for path in (abandoned, *users):
        path.write_bytes(b"data")
        age(path, 100_000)
    live.write_bytes(b"data")
    write_entry(entry_in(tmp_path, 2), b"kernel")
    assert set(tmp_path.iterdir()) == {live, *users}


def test_readers_get_a_whole_entry_or_none_while_others_evict(tmp_path, monkeypatch):
    monkeypatch.setenv("FP8LINEAR_CACHE_MB", "1")

    def use(turn):
        entry, content = entry_in(tmp_path, turn % 7), bytes([turn % 7]) * 300_000
        assert read_entry(entry) in (None, content)
        write_entry(entry, content)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(use, range(100)))
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 1_000_000


def test_a_read_only_cache_serves_its_entries(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError("Read-only file system")

    write_entry(entry_in(tmp_path, 0), b"kernel")
    monkeypatch.setattr(os, "utime", refuse)
    assert read_entry(entry_in(tmp_path, 0)) == b"kernel"


def test_a_tilde_in_the_caches_path_means_the_home(monkeypatch):
    monkeypatch.setenv("FP8LINEAR_CACHE_DIR", "~/x")
    assert cache_folder() == Path.home() / "x"


@pytest.mark.parametrize(
    ("name", "value"),
    [("FP8LINEAR_CACHE_DIR", "~nouser/x"), ("FP8LINEAR_CACHE_MB", "2GB"), ("FP8LINEAR_CACHE_MB", "-1")],
)
def test_a_bad_setting_is_named(tmp_path, monkeypatch, name, value):
    monkeypatch.setenv("FP8LINEAR_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv(name, value)
    with pytest.raises(fl.Error, match=name):
        write_entry(entry_in(cache_folder(), 0), b"kernel")
