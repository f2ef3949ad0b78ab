"""The namespace `torch.ops.fp8linear`."""

from typing import Any

import torch

LIBRARY = torch.library.Library("fp8linear", "DEF")


def define(schema: str, body: Any, fake: Any) -> None:
    name = LIBRARY.define(schema)
    LIBRARY.impl(name, body, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fp8linear::{name}", fake, lib=LIBRARY)


WEIGHT = "Tensor codes, Tensor scales, Tensor? bias, str layout"
