"""Runs a Python program in a fresh process that has imported only PyTorch, which takes seconds and so is done once."""

import json
import os
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

_SERVER = """
import gc, json, os, sys, torch
gc.freeze()
for line in sys.stdin:
    program, arguments, environment, output = json.loads(line)
    if (child := os.fork()) == 0:
        break
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
else:
    sys.exit()
os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
for number in (1, 2):
    os.dup2(os.open(f"{output}/{number}", os.O_WRONLY | os.O_CREAT | os.O_APPEND), number)
os.environ.clear()
os.environ.update(environment)
sys.argv[1:] = arguments
exec(program, {"__name__": "__main__"})
"""


@cache
def _server():
    """It ends when this process does, which closes its input."""
    pipe, root = subprocess.PIPE, Path(__file__).parents[2]
    return subprocess.Popen([sys.executable, "-c", _SERVER], stdin=pipe, stdout=pipe, text=True, cwd=root)


def run_python(program, *arguments, **variables):
    """As `python -c` in the repository's root, with the environment's `variables` changed."""
    server, environment = _server(), os.environ | {name: str(value) for name, value in variables.items()}
    with tempfile.TemporaryDirectory() as output:
        try:
            print(json.dumps([program, list(map(str, arguments)), environment, output]), file=server.stdin, flush=True)
            status = int(server.stdout.readline())
        except BaseException:  # such as a timeout, after which its answers would be one behind
            _server.cache_clear()
            server.kill()
            raise
        return subprocess.CompletedProcess(program, status, *(Path(output, name).read_text() for name in "12"))


def output_of(program, *arguments, **variables):
    done = run_python(program, *arguments, **variables)
    assert done.returncode == 0, done.stderr
    return done.stdout
