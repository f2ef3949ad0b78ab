"""The requests that `serve.py` sends to an engine, and what it measures of the answers."""

import random
from collections.abc import Sequence
from itertools import islice, pairwise
from time import perf_counter
from typing import Any

import numpy

from fp8linear.bench.engines import Batch, prompt_of

from .gpu_time import Kernel

TRACED_STEPS, TRACED_PROMPTS = 32, 4  # which fill one step of prefill
CLIENTS, MIXED_REQUESTS, LONG_EVERY = 32, 160, 8
LONG_PROMPT, SHORT_PROMPT, NEW_TOKENS = 2048, 192, (16, 96)


def generate(llm: Any, prompts: list[list[int]], new_tokens: int) -> Any:
    return llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], _greedy(new_tokens), use_tqdm=False)


def traced_step(llm: Any, batch: Batch, vocabulary: Sequence[int], tokens_a_step: int) -> tuple[list[Kernel], float]:
    """The kernels of a mean step, and the share of the requests whose last tokens differ.

    A router of random weights goes by a token's own embedding, so only different tokens spread over the experts.
    Decoding starts from prompts of one token, which makes the first step like the others.
    """
    steps = TRACED_STEPS if batch.new_tokens > 1 else 1
    requests, length = (batch.requests, 1) if steps > 1 else (TRACED_PROMPTS, batch.prompt_tokens)
    prompts = [prompt_of(request, length, vocabulary) for request in range(requests)]
    llm.collective_rpc("begin_trace")
    answers = generate(llm, prompts, 1 + (steps - 1) * tokens_a_step)
    kernels = [Kernel(name, count / steps, time / steps) for name, count, time in llm.collective_rpc("end_trace")[0]]
    return kernels, len({answer.outputs[0].token_ids[-1] for answer in answers}) / requests


def mixed_load(engine: Any, vocabulary: Sequence[int]) -> dict[str, float]:
    """Each client sends its next request when its last is answered, so that prompts arrive while others decode.

    The clients' first requests come all at once. They count for throughput, but not for the latencies.
    """
    lengths = random.Random(0)
    waiting = iter(range(MIXED_REQUESTS))
    times: dict[str, list[float]] = {}  # when each request was sent, and when each of its tokens came

    def send(count: int) -> None:
        for request in islice(waiting, count):
            prompt = prompt_of(request, SHORT_PROMPT if request % LONG_EVERY else LONG_PROMPT, vocabulary)
            sampling = _greedy(lengths.randint(*NEW_TOKENS), streamed=True)
            times[str(request)] = [perf_counter()]
            engine.add_request(str(request), {"prompt_token_ids": prompt}, sampling)

    started = perf_counter()
    send(CLIENTS)
    while engine.has_unfinished_requests():
        outputs, now = engine.step(), perf_counter()
        for output in outputs:
            times[output.request_id] += [now] * len(output.outputs[0].token_ids)
        send(sum(output.finished for output in outputs))
    result = {"mixed": sum(len(each) - 1 for each in times.values()) / (perf_counter() - started)}

    later = list(times.values())[CLIENTS:]
    latencies = {
        "first_token": [first - sent for sent, first, *_ in later],
        "between_tokens": [after - before for each in later for before, after in pairwise(each[1:])],
    }
    for name, seconds in latencies.items():
        result |= {f"{name}_p{share}_ms": 1e3 * float(numpy.percentile(seconds, share)) for share in (50, 99)}
    return result


def _greedy(new_tokens: int, streamed: bool = False) -> Any:
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    kind = RequestOutputKind.DELTA if streamed else RequestOutputKind.FINAL_ONLY
    return SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False, output_kind=kind)
