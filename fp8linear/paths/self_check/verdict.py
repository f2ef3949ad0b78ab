"""What a self-check found."""

from dataclasses import dataclass
from typing import Literal

Outcome = Literal["passed", "wrong", "faulted", "hung", "slower", "unfinished"]

_COMPLAINTS = {
    "wrong": "it gave a wrong result in its self-check",
    "faulted": "it faulted in its self-check",
    "hung": "it hung in its self-check",
    "slower": "it was slower than the next path in its self-check",
    "unfinished": "its self-check could not run",
}
_REMEDIES = {
    "slower": "set FP8LINEAR_SELF_CHECK=untimed",
    "unfinished": "run `fp8linear doctor` once while the GPU is free",
}


@dataclass(frozen=True)
class Verdict:
    path: str
    outcome: Outcome
    detail: str
    experts: bool = False  # it is about the grouped kernels
    block: str = ""  # it is about every config for weights whose scales have this block
    slower_than_bf16: bool = False  # with many tokens; the path serves all the same, since it still saves memory

    @property
    def passed(self) -> bool:
        return self.outcome == "passed"

    @property
    def summary(self) -> str:
        return f"{self.outcome}, but slower than BF16" if self.slower_than_bf16 else self.outcome

    @property
    def scope(self) -> str:
        return " for experts" if self.experts else f" for {self.block} scales" if self.block else ""

    @property
    def complaint(self) -> str:
        return f"{_COMPLAINTS[self.outcome]}{self.scope} ({self.detail})"

    @property
    def remedy(self) -> str:
        remedy = _REMEDIES.get(self.outcome, "check again with `fp8linear doctor --recheck`")
        return remedy.replace(
            "doctor", "doctor --experts" if self.experts else "doctor --full" if self.block else "doctor"
        )
