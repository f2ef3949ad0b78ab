"""What a self-check found."""

from dataclasses import dataclass
from typing import Literal

Outcome = Literal["passed", "wrong", "faulted", "hung", "unfinished"]

_COMPLAINTS = {
    "wrong": "it gave a wrong result in its self-check",
    "faulted": "it faulted in its self-check",
    "hung": "it hung in its self-check",
    "unfinished": "its self-check could not run",
}


@dataclass(frozen=True)
class Verdict:
    path: str
    outcome: Outcome
    detail: str
    scheme: str  # as the path holds it
    experts: bool = False  # it is about the grouped kernels
    block: str = ""  # it is about the kernels for weights whose scales have this block

    @property
    def passed(self) -> bool:
        return self.outcome == "passed"

    @property
    def scope(self) -> str:
        return f" for {'experts with ' * self.experts}{self.block} scales" if self.block else ""

    @property
    def complaint(self) -> str:
        return f"{_COMPLAINTS[self.outcome]}{self.scope} ({self.detail})"

    @property
    def remedy(self) -> str:
        command = "fp8linear doctor --full" if self.block else "fp8linear doctor"
        if self.outcome == "unfinished":
            return f"run `{command}` once while the GPU is free"
        return f"check again with `{command} --recheck`"
