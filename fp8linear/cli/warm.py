import shutil

from ..bench.verify.server import FLAG, EngineError, private_arguments, serving, without
from ..cuda.cache import survey
from ..errors import Error
from .output import print_rows, size
from .verify import EngineArguments, Logs, ServedModel, Timeout, log_folder, say


def warm(model: ServedModel, arguments: EngineArguments = None, logs: Logs = None, timeout: Timeout = 3600) -> None:
    """Fill the kernel cache for a model by starting vLLM once, so that later starts compile none of our kernels."""
    words, before = [*without(private_arguments(arguments or []), "quantization", "q"), *FLAG], survey()
    if not before.is_writable:
        raise Error(
            f"{before.folder}: the kernel cache cannot be written; set FP8LINEAR_CACHE_DIR to a folder that can"
        )
    log = log_folder(logs) / "flag.log"
    say(f"Starting vLLM with the flag; its log is {log}")
    try:
        with serving(model, words, log, timeout):
            pass  # every kernel compiles as the model loads
    except EngineError as error:
        raise Error(f"vLLM with the flag {error}") from None
    after = survey()
    if not after.kernels:
        cure = "run this on the GPU that will serve, with FP8LINEAR_CACHE_MB above 0"
        raise Error(f"the engine started, but left no kernel in {after.folder}; {cure}, and see {log}")
    if logs is None:
        shutil.rmtree(log.parent)
    counts = f"{len(after.kernels)}, of which {len(after.kernels - before.kernels)} are new"
    print_rows([("Cache", str(after.folder)), ("Kernels", counts), ("Size", size(after.bytes))])
