"""One live engine: `python -m tests.integrations.sglang.live JOB`, where JOB is a JSON file. It writes JOB.answers."""

import json
import os
import random
import sys
from functools import partial
from pathlib import Path

from safetensors.torch import load_file

NEW_TOKENS, CANDIDATES = 8, 16
PROMPT_LENGTHS = (5, 37, 130, 200)
SETTINGS = {
    "quantization": "fp8linear",
    "host": "127.0.0.1",
    "skip_tokenizer_init": True,
    "attention_backend": "triton",
    "sampling_backend": "pytorch",
    "grammar_backend": "none",
    "context_length": 256,
    "mem_fraction_static": 0.98,  # only `max_total_tokens` limits the cache, since other engines share the card
    "max_total_tokens": 2048,
    "max_running_requests": 4,
    "disable_radix_cache": True,
    "cuda_graph_bs_decode": [1, 4],
    "cuda_graph_bs_prefill": [8, 48],
    "log_level": "info",
}


def scheduler_on_a_shared_card(*arguments):
    """NCCL refuses two ranks on one card, so they talk through gloo. That checks results, not speed."""
    from sglang.srt.distributed import bootstrap, parallel_state
    from sglang.srt.layers.logits_processor import triton_symm_mem_ag
    from sglang.srt.managers.scheduler import run_scheduler_process

    start_group = parallel_state.GroupCoordinator.__init__
    parallel_state.GroupCoordinator.__init__ = lambda self, **named: start_group(self, **named | {"use_pynccl": False})
    bootstrap.get_default_distributed_backend = lambda _: "gloo"
    triton_symm_mem_ag.MultimemAllGatherer._create_state = lambda *_, **__: None
    run_scheduler_process(*arguments)


def share_the_card():
    from sglang.srt.entrypoints import engine

    os.environ["SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK"] = "0"
    engine.compute_local_gpu_id = lambda *_, **__: 0
    engine.Engine.run_scheduler_process_func = staticmethod(scheduler_on_a_shared_card)


def answers(engine, prompts, adapter):
    """Each as the fields of an `Answer`."""
    sampling = {"max_new_tokens": NEW_TOKENS, "ignore_eos": True, "temperature": 0}
    outputs = engine.generate(
        input_ids=prompts,
        sampling_params=sampling,
        return_logprob=True,
        logprob_start_len=0,
        top_logprobs_num=CANDIDATES,
        lora_path=adapter and [adapter] * len(prompts),
    )
    found = []
    for prompt, output in zip(prompts, outputs, strict=True):
        facts = output["meta_info"]
        print("steps of speculation:", facts.get("spec_verify_ct"))
        tokens = prompt + [token for _, token, _ in facts["output_token_logprobs"]]
        rows = facts["input_top_logprobs"][1:] + facts["output_top_logprobs"]
        found.append((tokens, len(prompt), [[(token, value) for value, token, _ in row] for row in rows]))
    return found


def main(file):
    import sglang

    job, dice = json.loads(file.read_text()), random.Random(0)
    prompts = [[dice.randrange(256) for _ in range(length)] for length in PROMPT_LENGTHS]
    if job["settings"].get("tp_size", 1) > 1:
        share_the_card()
    engine = sglang.Engine(model_path=job["first"], **SETTINGS | job["settings"])
    ask, results = partial(answers, engine, adapter="adapter" if "lora_paths" in job["settings"] else None), {}
    try:
        if job["first"] != job["model"]:
            results["before"] = ask(prompts)
            tensors = load_file(Path(job["model"]) / "model.safetensors")
            for is_first_half in (True, False):  # two sessions, each of which leaves out part of some layers
                half = [
                    each for each in tensors.items() if ("up_proj" in each[0] or "k_proj" in each[0]) == is_first_half
                ]
                engine.begin_weight_update()
                print("update:", engine.update_weights_from_tensor(half), engine.end_weight_update())
        results["after"] = ask(prompts) + ask(prompts[:1]) + ask(prompts[1:2])
        file.with_suffix(".partial").write_text(json.dumps(results))
        file.with_suffix(".partial").rename(file.with_suffix(".answers"))
    finally:
        engine.shutdown()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
