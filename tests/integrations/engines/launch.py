"""vLLM's command line. It inspects a model's class in its own process, which saves importing vLLM once more."""

from vllm.entrypoints.cli.main import main
from vllm.model_executor.models import registry

if __name__ == "__main__":
    registry._run_in_subprocess = lambda job: job()  # harmless even if that starts CUDA, since workers are spawned
    main()
