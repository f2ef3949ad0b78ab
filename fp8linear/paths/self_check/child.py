"""A trial in a process of its own, since a fault ruins a CUDA context and a bad barrier never returns."""

import json
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import astuple

import torch

from ...cuda import compiler
from .trial import Trial
from .verdict import Outcome, Verdict

START_SECONDS = 180.0  # to import PyTorch and open the GPU
TRIAL_SECONDS = 120.0  # to end, or to compile one more kernel

_NO_MEMORY = 2  # CUDA's error code, as a torch.AcceleratorError carries it
_STARTED, _VERDICT = "fp8linear started", "fp8linear verdict "  # libraries print too


def run(trial: Trial) -> Verdict:
    try:
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import main; main()"],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(entry or os.curdir for entry in map(str, sys.path))},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
    except OSError as error:
        return trial.verdict("unfinished", f"no child process: {error}")
    assert process.stdin
    assert process.stdout
    timed_out = threading.Event()

    def allow(seconds: float) -> threading.Timer:
        def stop() -> None:
            timed_out.set()
            process.kill()

        timer = threading.Timer(seconds, stop)
        timer.start()
        return timer

    started, last_words, timer = False, "", allow(START_SECONDS)
    try:
        with suppress(BrokenPipeError), process.stdin:
            process.stdin.write(pickle.dumps(trial))
        for line in (raw.decode(errors="replace").strip() for raw in process.stdout):
            if line.startswith(_VERDICT):
                return Verdict(*json.loads(line.removeprefix(_VERDICT)))
            if line == _STARTED:
                timer.cancel()
                started, last_words, timer = True, "", allow(TRIAL_SECONDS)
            elif line:
                last_words = f": {line}"
        status = process.wait()
    finally:
        timer.cancel()
        process.kill()
        process.stdout.close()
        process.wait()
    if timed_out.is_set():
        seconds = TRIAL_SECONDS if started else START_SECONDS
        return trial.verdict("hung" if started else "unfinished", f"no answer in {seconds:g} s")
    ending = f"the child process ended with status {status}{last_words}"
    stopped_from_outside = -status in (signal.SIGKILL, signal.SIGTERM, signal.SIGINT)
    return trial.verdict("faulted" if started and not stopped_from_outside else "unfinished", ending)


def main() -> None:
    trial: Trial = pickle.load(sys.stdin.buffer)
    outcome: Outcome = "unfinished"
    try:
        trial.enter_device()
        torch.zeros(1, device=trial.device).item()
        _say(_STARTED)
        threading.Thread(target=_report_progress, daemon=True).start()
        outcome = "faulted"
        verdict = trial.run()
    except Exception as error:
        words = str(error).strip().partition("\n")[0]
        verdict = trial.verdict("unfinished" if _lacks_memory(error) else outcome, f"{type(error).__name__}: {words}")
    _say(_VERDICT + json.dumps(astuple(verdict)))


def _lacks_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or getattr(error, "error_code", 0) == _NO_MEMORY


def _say(line: str) -> None:
    os.write(1, f"\n{line}\n".encode())  # in one piece, whatever other threads print


def _report_progress() -> None:
    """Restarts the parent's timer after each kernel, so that a slow CPU does not pass for a GPU that hangs."""
    seen = 0
    while True:
        time.sleep(1)
        if seen < (seen := len(compiler.compiled)):
            _say(_STARTED)
