"""One live engine: `python -m tests.integrations.sglang.live JOB`, where JOB is a JSON file. It writes JOB.answers."""

import json
import random
import sys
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
    "mem_fraction_static": 0.5,  # the rest is slack, for the other engines
    "max_total_tokens": 2048,
    "max_running_requests": 4,
    "disable_radix_cache": True,
    "cuda_graph_bs_decode": [1, 4],
    "cuda_graph_bs_prefill": [8, 48],
    "log_level": "info",
}


def answers(engine, prompts):
    """Each as the fields of an `Answer`."""
    sampling = {"max_new_tokens": NEW_TOKENS, "ignore_eos": True, "temperature": 0}
    outputs = engine.generate(
        input_ids=prompts,
        sampling_params=sampling,
        return_logprob=True,
        logprob_start_len=0,
        top_logprobs_num=CANDIDATES,
    )
    found = []
    for prompt, output in zip(prompts, outputs, strict=True):
        facts = output["meta_info"]
        tokens = prompt + [token for _, token, _ in facts["output_token_logprobs"]]
        rows = facts["input_top_logprobs"][1:] + facts["output_top_logprobs"]
        found.append((tokens, len(prompt), [[(token, value) for value, token, _ in row] for row in rows]))
    return found


def main(file):
    import sglang

    job, dice = json.loads(file.read_text()), random.Random(0)
    prompts = [[dice.randrange(256) for _ in range(length)] for length in PROMPT_LENGTHS]
    engine = sglang.Engine(model_path=job["first"], **SETTINGS | job["settings"])
    results = {}
    try:
        if job["first"] != job["model"]:
            results["before"] = answers(engine, prompts)
            tensors = load_file(Path(job["model"]) / "model.safetensors")
            for is_first_half in (True, False):  # two sessions, each of which leaves out part of some layers
                half = [
                    each for each in tensors.items() if ("up_proj" in each[0] or "k_proj" in each[0]) == is_first_half
                ]
                engine.begin_weight_update()
                print("update:", engine.update_weights_from_tensor(half), engine.end_weight_update())
        results["after"] = answers(engine, prompts) + answers(engine, prompts[:1]) + answers(engine, prompts[1:2])
        file.with_suffix(".partial").write_text(json.dumps(results))
        file.with_suffix(".partial").rename(file.with_suffix(".answers"))
    finally:
        engine.shutdown()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
