"""Safetensors files, read and written a piece at a time.

Converting needs memory that follows neither a file's size nor a tensor's. The safetensors library writes a file only
from tensors that are all in memory. It reads by mapping the file, or with `backend="pread"` (as of 0.8) by reading a
whole tensor for each slice of it. So this module handles the format itself: 8 bytes of length, a JSON header, the data.
"""

import json
import math
import os
import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, BinaryIO, NamedTuple

import torch
from pydantic import BaseModel, Field

from ...errors import Error, about
from .configs import validate
from .files import TENSOR_LIST_LIMIT, file_errors, parse_json, reading, refuse_lfs_pointer

DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I16": torch.int16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

_DOWNLOAD = "download the file again"
_Count = Annotated[int, Field(ge=0, lt=2**62, strict=True)]


class _Entry(BaseModel):
    dtype: str
    shape: list[_Count] = Field(max_length=32)
    data_offsets: tuple[_Count, _Count]


class Spec(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class FileState(NamedTuple):
    """Changes whenever a file is written or replaced. A program can set the modification time, but not the others."""

    inode: int
    size: int
    modified: int
    changed: int

    @classmethod
    def of(cls, file: Path | int) -> "FileState":
        status = os.stat(file)  # noqa: PTH116
        return cls(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@dataclass(frozen=True)
class StoredTensor:
    name: str
    file: Path
    dtype: torch.dtype
    shape: tuple[int, ...]
    start: int  # in the file
    key: str  # its name in the file, which differs where a dialect has names of its own for weights
    state: FileState | None  # of the file when its header was read; None if it is not downloaded

    @property
    def spec(self) -> Spec:
        return Spec(self.dtype, self.shape)

    @property
    def size(self) -> int:
        return self.spec.size

    def read(self, index: int | None = None) -> torch.Tensor:
        """The tensor, or one slice of it along its first dimension."""
        shape = self.shape if index is None else self.shape[1:]
        count = math.prod(shape)
        return self.read_flat((index or 0) * count, count).view(shape)

    def read_flat(self, first: int, count: int) -> torch.Tensor:
        values = torch.empty(count, dtype=self.dtype, device="cpu")
        with reading(self.file) as file:
            file.seek(self.start + first * self.dtype.itemsize)
            whole = not count or file.readinto(_memory(values)) == values.nbytes
            self.check_unchanged(file.fileno())  # after reading, so that a write at any earlier time is seen
        if not whole:
            raise Error(f"{self.file}: the file ends inside {self.name}; {_DOWNLOAD}")
        return values

    def check_unchanged(self, descriptor: int | None = None) -> None:
        """Raise if the file is no longer the one whose header placed this tensor."""
        with file_errors(self.file):
            if FileState.of(self.file if descriptor is None else descriptor) != self.state:
                raise Error(f"{self.file}: the file changed while it was read; wait until it is saved, and run again")


def read_header(path: Path) -> dict[str, StoredTensor]:
    """The tensors of a file, after checking that all their bytes are there."""
    with reading(path) as file:
        state = FileState.of(file.fileno())
        size = state.size
        start = file.read(32)
        refuse_lfs_pointer(path, start)
        length = int.from_bytes(start[:8], "little")
        if size > 8 and start[8:9] != b"{":
            raise Error(f"{path}: this is not a safetensors file; {_DOWNLOAD}")
        if length > (limit := TENSOR_LIST_LIMIT.bytes):
            raise Error(f"{path}: a header of {length:,} bytes is past the limit of {limit:,}; {_DOWNLOAD}")
        if size < 8 + max(length, 1):
            raise Error(f"{path}: truncated inside its header, at {size:,} bytes; {_DOWNLOAD}")
        file.seek(8)
        header = parse_json(file.read(length), f"{path}, header", TENSOR_LIST_LIMIT)
    tensors = parse_header(path, header, 8 + length, state)
    needed = 8 + length + sum(tensor.size for tensor in tensors.values())
    if size != needed:
        fault = "truncated" if size < needed else "longer than its header says"
        raise Error(f"{path}: {fault}, with {size:,} bytes in place of {needed:,}; {_DOWNLOAD}")
    return tensors


def parse_header(
    path: Path, header: Mapping[str, Any], data_start: int, state: FileState | None = None
) -> dict[str, StoredTensor]:
    tensors = []
    for name, fields in header.items():
        if name == "__metadata__":
            if not isinstance(fields, dict | None) or not all(isinstance(v, str) for v in (fields or {}).values()):
                raise Error(f"{path}: the header's metadata is not all text; {_DOWNLOAD}")
            continue
        with about(f"{path}: {name}"):
            entry = validate(_Entry, fields, _DOWNLOAD)
            if entry.dtype not in DTYPES:
                raise Error(f"fp8linear cannot read the type {entry.dtype}; start from a 16-bit or 8-bit checkpoint")
            begin, end = entry.data_offsets
            tensor = StoredTensor(name, path, DTYPES[entry.dtype], tuple(entry.shape), data_start + begin, name, state)
            if end - begin != tensor.size:
                raise Error(f"{end - begin:,} bytes do not fit the shape {tensor.shape}; {_DOWNLOAD}")
        tensors.append(tensor)
    tensors.sort(key=lambda tensor: (tensor.start, tensor.size))
    position = data_start
    for tensor in tensors:
        if tensor.start != position:
            raise Error(f"{path}: {tensor.name} overlaps another tensor or follows a gap; {_DOWNLOAD}")
        position += tensor.size
    return {tensor.name: tensor for tensor in tensors}


class ShardWriter:
    """Writes the header for `specs` at once, then takes each tensor's values in pieces, from any thread."""

    def __init__(self, file: BinaryIO, specs: Mapping[str, Spec]) -> None:
        header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
        position = 0
        # Widest types first, which aligns every tensor with no padding.
        for name, spec in sorted(specs.items(), key=lambda item: -item[1].dtype.itemsize):
            offsets = [position, position + spec.size]
            header[name] = {"dtype": DTYPE_NAMES[spec.dtype], "shape": spec.shape, "data_offsets": offsets}
            position += spec.size
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        file.write(len(text).to_bytes(8, "little") + text)
        file.flush()
        self._file, self._specs = file, specs
        self._starts = {name: 8 + len(text) + header[name]["data_offsets"][0] for name in specs}
        self._written = dict.fromkeys(specs, 0)
        self._counting = threading.Lock()

    def write(self, name: str, first: int, values: torch.Tensor) -> None:
        """Place `values` in a tensor, from its element number `first` on."""
        if not values.numel():
            return
        data, position = _memory(values.contiguous().cpu()), self._starts[name] + first * values.dtype.itemsize
        while data:
            count = os.pwrite(self._file.fileno(), data, position)
            data, position = data[count:], position + count
        with self._counting:
            self._written[name] += values.nbytes

    def append(self, name: str, values: torch.Tensor) -> None:
        """Continue a tensor that one thread writes in order."""
        self.write(name, self._written[name] // values.dtype.itemsize, values)

    def finish(self) -> None:
        uneven = [name for name, spec in self._specs.items() if self._written[name] != spec.size]
        assert not uneven, f"the plan and the data of {uneven} differ in size"
        os.fsync(self._file.fileno())


def total_size(tensors: Iterable[StoredTensor | Spec]) -> int:
    return sum(tensor.size for tensor in tensors)


def _memory(tensor: torch.Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data
