"""Kill a writer before each of its file-system steps in turn.

    python -m tests.checkpoint.kills JOBS

JOBS is a JSON list of `[folder, options]`. For N = 0, 1, ..., `folder/start` is copied to `folder/N`, and a fork writes
`folder/N/dest` until SIGKILL stops it at step N. The last copy is that of the first fork that was not stopped.
"""

import gc
import itertools
import json
import os
import shutil
import signal
import sys
from functools import partial
from pathlib import Path

from fp8linear.checkpoint.convert import convert


def write(dest, source, save=False, **options):
    """Convert `source`, or with `save` write its weights alone, as for a module that has no config."""
    if not save:
        return convert(source, dest, "bf16", device="cpu", **options)
    from fp8linear.checkpoint.folder.staging import saving  # write_killed.py runs the rest under earlier versions

    with saving(dest, **options) as new:
        for path in Path(source).glob("model*"):
            shutil.copyfile(path, new / path.name)
    return None


def changes_a_file(event, arguments):
    """Whether an audit event is about to change the file system. Making a folder that exists, say, does not."""
    if event == "open":
        return arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if event == "os.mkdir":
        return not os.path.lexists(arguments[0])
    return event in ("os.rename", "os.remove", "os.rmdir", "os.chmod", "os.link") and os.path.lexists(arguments[0])


def die_at(step, folder):
    steps = itertools.count()

    def hook(event, arguments):
        if changes_a_file(event, arguments) and str(arguments[0]).startswith(str(folder)) and next(steps) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)


def kill_at_each_step(folder, writer):
    """Returns the copies of `folder/start`, in each of which `writer` was given `dest`."""
    os.fsync = lambda descriptor: None  # it is slow, and matters only when the power fails
    writer(folder / "warm-up")  # so that no fork has to import anything
    gc.freeze()  # or each fork's collector would copy the whole heap
    copies = []
    while True:
        copies.append(shutil.copytree(folder / "start", folder / str(len(copies))))
        if os.fork() == 0:
            die_at(len(copies) - 1, copies[-1])
            writer(copies[-1] / "dest")
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.wait()[1])
        if status == 0:
            return copies
        assert status == -signal.SIGKILL


if __name__ == "__main__":
    for name, settings in json.loads(sys.argv[1]):
        kill_at_each_step(Path(name), partial(write, **settings))
