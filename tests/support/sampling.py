"""Which share of the slow combinations a run takes. It goes by the commit, so that CI comes to all of them."""

import subprocess
import zlib
from pathlib import Path

SHARES = 3


def sample_of(root=Path(__file__).parents[2]):
    """A number that differs from commit to commit. An exported tree has none, so there it comes from the source."""
    if (root / ".git").exists():
        identity = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=root)
    else:
        files = (file for pattern in ("fp8linear/**/*.py", "csrc/**/*.cu*") for file in root.glob(pattern))
        identity = b"".join(file.read_bytes() for file in sorted(files))
    return zlib.crc32(identity) % 10_000


def share(items, turn):
    """Consecutive turns give every item between them."""
    return list(items)[turn % SHARES :: SHARES]
