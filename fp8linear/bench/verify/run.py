"""Three engines in turn, and the verdict.

    flag      writes a continuation of each prompt, reads the whole texts again, and is timed
    stock     reads the same texts, and is timed
    control   stock again, with FP8 rounding added to its layers; it reads the same texts

The control's distance from stock is what 8 bits cost this model on these texts. It shares no loader and no kernel with
the flag, so a fault of ours cannot widen it.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain, cycle, islice
from pathlib import Path
from typing import Literal, NamedTuple

from ..engines import BATCHES, Batch, tokens_a_second, warm_up
from . import probe
from .answers import TOLERANCE, Difference, Prompt, difference
from .server import FLAG, Candidates, EngineError, Server, serving, value_of, without

NEW_TOKENS, LONGEST_PROMPT = 64, 1024
ALONE, TOGETHER = 4, 16  # the kernels differ with the size of the batch
TIMED = ("decode_1", "decode_16", "decode_64", "prefill")


@dataclass
class Figures:
    model: str
    layers: dict[str, dict[str, int]]  # for each kind, how many each method serves
    weight_bytes: int  # on the GPU that holds most
    start_seconds: float
    tokens_a_second: dict[str, float]

    @property
    def uses_our_kernels(self) -> bool:
        return any(server.startswith(probe.OURS) for servers in self.layers.values() for server in servers)


@dataclass
class Verification:
    verdict: Literal["passed", "failed", "not compared"] = "not compared"
    reason: str = ""
    flag: Figures | None = None
    stock: Figures | None = None
    differences: dict[str, Difference] = field(default_factory=dict)  # by the name of a batch
    tolerance: float = TOLERANCE
    speedups: dict[str, float] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)  # from the flag's log


class _Text(NamedTuple):
    batch: str
    tokens: list[int]  # a prompt and its continuation
    decoded: list[Candidates]  # for the continuation


@dataclass
class Verifier:
    model: str
    arguments: Sequence[str]  # vLLM's
    prompts: Sequence[Prompt]
    original: str | None  # for stock to serve in the model's place
    logs: Path
    patience: float
    say: Callable[[str], None]

    def run(self) -> Verification:
        result = Verification()
        try:
            self._compare(result)
        except EngineError as error:
            result.reason = str(error)
            if result.flag is None:
                result.verdict = "failed"
            elif result.stock is None and self.original is None:
                result.reason += ". If stock vLLM cannot serve this checkpoint, name its 16-bit source with --original"
        return result

    def _compare(self, result: Verification) -> None:
        plain = without(self.arguments, "quantization", "q")
        with self._engine("flag", "vLLM with the flag", self.model, [*plain, *FLAG]) as server:
            prompts, context = self._tokenize(server)
            vocabulary = sorted({token for prompt in prompts for token in prompt})
            texts = self._write(server, prompts, min(NEW_TOKENS, context // 2))
            flag = self._read(server, texts)
            result.flag = self._measure(server, self.model, vocabulary, context)
            result.warnings = server.warnings()
        if not result.flag.uses_our_kernels:
            result.reason = "the flag left every layer to vLLM, so it changes nothing for this model"
            return

        model = self.original or self.model
        arguments = plain if value_of(self.arguments, "--quantization", "-q") == probe.OURS else list(self.arguments)
        arguments = without(arguments, "revision") if self.original else arguments
        with self._engine("stock", "stock vLLM", model, arguments) as server:
            stock = self._read(server, texts)
            result.stock = self._measure(server, model, vocabulary, context)
        if result.stock.uses_our_kernels:
            result.reason = "fp8linear serves this model even without the flag; name its 16-bit source with --original"
            return
        speeds = result.stock.tokens_a_second
        result.speedups = {name: speed / speeds[name] for name, speed in result.flag.tokens_a_second.items()}

        with self._engine("control", "stock vLLM with FP8 rounding", model, [*arguments, "--enforce-eager"]) as server:
            server.ask_workers("add_rounding")
            control = self._read(server, texts, 1)  # each text then meets other errors in the weights
        result.differences = dict(_differences(texts, stock, flag, control))
        worst = max(each.kl / max(each.expected_kl, 1e-30) for each in result.differences.values())
        result.verdict = "passed" if all(each.passed for each in result.differences.values()) else "failed"
        result.reason = (
            f"the flag's answers differ from stock's by up to {worst:,.1f} times what FP8 rounding causes, "
            f"and the limit is {TOLERANCE}"
        )

    @contextmanager
    def _engine(self, role: str, title: str, model: str, arguments: Sequence[str]) -> Iterator[Server]:
        log = self.logs / f"{role}.log"
        self.say(f"Starting {title}; its log is {log}")
        try:
            with serving(model, arguments, log, self.patience) as server:
                yield server
        except EngineError as error:
            raise EngineError(f"{title} {error}") from None

    def _tokenize(self, server: Server) -> tuple[list[list[int]], int]:
        """The prompts, each cut to what leaves room for a continuation; and the engine's longest sequence."""
        answers = [server.tokenize(prompt) for prompt in self.prompts]
        context = answers[0][1]
        return [tokens[: min(LONGEST_PROMPT, context // 2 - 1)] for tokens, _ in answers], context

    def _write(self, server: Server, prompts: list[list[int]], new_tokens: int) -> list[_Text]:
        self.say("  decoding")
        filled = list(islice(cycle(prompts), len(prompts) + -len(prompts) % TOGETHER))
        batches = [[prompt] for prompt in filled[:: len(filled) // ALONE]] + _in_batches(filled, TOGETHER)
        return [
            _Text(f"decode_{len(batch)}", prompt + tokens, candidates)
            for batch in batches
            for prompt, (tokens, candidates) in zip(batch, server.decode(batch, new_tokens), strict=True)
        ]

    def _read(self, server: Server, texts: Sequence[_Text], together: int = TOGETHER) -> list[list[Candidates]]:
        self.say(f"  reading {sum(len(text.tokens) for text in texts):,} tokens")
        return [
            each for batch in _in_batches([text.tokens for text in texts], together) for each in server.score(batch)
        ]

    def _measure(self, server: Server, model: str, vocabulary: Sequence[int], context: int) -> Figures:
        self.say("  timing")
        speeds = {}
        for name in TIMED:
            requests, prompt, new = BATCHES[name]
            new = min(new, context // 2)
            batch = Batch(requests, min(prompt, context - new), new)
            warm_up(server.generate, batch, vocabulary)
            speeds[name] = tokens_a_second(server.generate, batch, vocabulary)
        workers = server.ask_workers("describe")
        weight_bytes = max(worker["weight_bytes"] for worker in workers)
        return Figures(model, probe.count_layers(workers), weight_bytes, server.start_seconds, speeds)


def _in_batches(sequences: list[list[int]], size: int) -> list[list[list[int]]]:
    return [sequences[start : start + size] for start in range(0, len(sequences), size)]


def _differences(
    texts: Sequence[_Text], stock: list[list[Candidates]], flag: list[list[Candidates]], control: list[list[Candidates]]
) -> Iterator[tuple[str, Difference]]:
    """No engine can be made to decode a given text, so the flag's decoding is held against the others' prefill."""
    for batch in dict.fromkeys(text.batch for text in texts):
        positions = (
            position
            for text, theirs, rounded in zip(texts, stock, control, strict=True)
            if text.batch == batch
            for position in zip(theirs[::-1], text.decoded[::-1], rounded[::-1], strict=False)  # from their ends
        )
        yield batch, difference(*zip(*positions, strict=True))
    yield "prefill", difference(*([*chain.from_iterable(each)] for each in (stock, flag, control)))
