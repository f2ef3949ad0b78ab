"""Runs vLLM's command line in a process group of its own, forked from a server that has run preload.py."""

import multiprocessing
import multiprocessing.forkserver
import os
import sys
import tempfile
import threading
from functools import cache
from pathlib import Path
from unittest import mock

_starting = threading.Lock()  # a start also polls the other children, which two threads must not do at once


@cache
def fork_server(**environment):
    """Returns its context, and the folder that its children share for as long as this process lives."""
    context, shared = multiprocessing.get_context("forkserver"), tempfile.TemporaryDirectory()
    context.set_forkserver_preload([f"{__package__}.preload"])
    path = os.pathsep.join([str(Path(__file__).parents[3]), *filter(None, sys.path)])
    with mock.patch.dict(os.environ, environment, PYTHONPATH=path, FP8LINEAR_TEST_SHARED=shared.name):
        multiprocessing.forkserver.ensure_running()
    return context, shared


def start(context, arguments, environment, log):
    process = context.Process(target=_run, args=(arguments, environment, log))
    with _starting:
        process.start()
    return process


def _run(arguments, environment, log):
    os.setsid()
    file = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(file, 1)
    os.dup2(file, 2)
    os.environ.update(environment, VLLM_WORKER_MULTIPROC_METHOD="fork")
    sys.path[:0], sys.argv = environment["PYTHONPATH"].split(os.pathsep), ["vllm", *arguments]
    from vllm.entrypoints.cli.main import main

    from . import preload  # noqa: F401  # the fork server passes over an ImportError, which this shows

    main()
