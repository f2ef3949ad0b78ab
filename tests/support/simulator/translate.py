"""Turns preprocessed CUDA C++ into plain C++, by replacing each `asm` statement with calls of the simulator."""

import re

_TYPE = {"e4m3": "sim::E4M3", "s8": "sim::S8", "bf16": "sim::BF16", "f16": "sim::F16"}

# The first pattern that an asm's text holds gives its meaning. %n is an operand, and \n a group of the pattern.
_MEANINGS = {
    r"^$|^mov\.b32|^fence|prefetch|griddepcontrol|setmaxnreg|wgmma\.fence": "",
    r"createpolicy|%%smid": "%0 = 0;",
    r"elect\.sync": "__syncwarp(); %0 = sim::thread_index.x % 32 == 0;",
    r"^bar\.sync": "sim::sync_block(%0, %1);",
    r"barrier\.cluster\.arrive": "sim::arrive_at_cluster();",
    r"barrier\.cluster\.wait": "sim::wait_for_cluster();",
    r"mbarrier\.init": "sim::init_barrier(%0, %1);",
    r"cp\.async\.mbarrier\.arrive\.noinc": "sim::arrive_after_copies(%0);",
    r"mbarrier\.arrive\.expect_tx": "sim::arrive(%0, %1);",
    r"mbarrier\.arrive\.shared::cta": "sim::arrive(%0, 0);",
    r"mbarrier\.arrive\.shared::cluster": "sim::arrive(sim::in_block(%0, %1), 0);",
    r"mbarrier\.try_wait": "%0 = sim::wait(%1, %2);",
    r"st\.async": "sim::send(sim::in_block(%1, %0), {%3, %4, %5, %6}, sim::in_block(%2, %0));",
    r"cp\.async\.cg.*cache_hint": "if (%0) sim::copy(%1, %2, 16, false);",
    r"cp\.async\.cg": "if (%0) sim::copy(%1, %2, 16, %3);",
    r"cp\.async\.ca": "if (%0) sim::copy(%1, %2, 4, false);",
    r"commit_group": "sim::commit_copies();",
    r"wait_group": "sim::wait_for_copies(%0);",
    r"bulk\.tensor\.2d\.global": "sim::store_box(%0, %1, %2, %3);",
    r"bulk\.tensor\.3d.*multicast": "sim::load_box(%0, %1, %2, %3, %4, %5, %6);",
    r"bulk\.tensor\.3d": "sim::load_box(%0, %1, %2, %3, %4, %5, 0);",
    r"bulk\.tensor.*multicast": "sim::load_box(%0, %1, %2, %3, -1, %4, %5);",
    r"bulk\.tensor": "sim::load_box(%0, %1, %2, %3, -1, %4, 0);",
    r"bulk.*multicast": "sim::load_bytes(%0, %1, %2, %3, %4);",
    r"cp\.async\.bulk": "sim::load_bytes(%0, %1, %2, %3, 0);",
    r"st\.relaxed\S*b64": "*%0 = %1;",
    r"st\.relaxed": "((u64*)%0)[0] = %1, ((u64*)%0)[1] = %2;",
    r"ld\.relaxed": "sim::poll(); %0 = ((const u64*)%2)[0], %1 = ((const u64*)%2)[1];",
    r"red\.relaxed.*max.*min.*xor": "%0 = min(max(*%1, %2), %3); *%1 = %0 ^ %4;",
    r"ldmatrix": "u32 got[4]; sim::load_matrices(got, %4); %0 = got[0], %1 = got[1], %2 = got[2], %3 = got[3];",
    r"stmatrix.*trans": "const u32 given[] = {%1, %2, %3, %4}; sim::store_transposed(given, %0);",
    r"stmatrix": "const u32 given[] = {%1, %2, %3, %4}; sim::store_matrices(given, %0);",
    r"^mma\.sync\.aligned\.m16n8k\d+\.row\.col\.\w+\.(\w+)": (
        r"const u32 of_a[] = {%4, %5, %6, %7}, of_b[] = {%8, %9}; sim::mma(\1, &%0, of_a, of_b);"
    ),
    r"m64n(\d+)k\d+\.\w+\.(\w+)\S+ {.*?}, {(.*?)}": (
        r"const u32 of_a[] = {\3}; sim::wgmma_rs(\2, \1, &%3, of_a, %1, %2);"
    ),
    r"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)k32\.\w+\.(\w+)": r"sim::wgmma(\2, \1, &%3, %0, %1, %2);",
    r"cvt\.f32\.f16": "%0 = sim::widen(sim::F16, %1);",
    r"cvt\.rn\.satfinite\.e4m3x2": "%0 = sim::narrow(sim::E4M3, %1) << 8 | sim::narrow(sim::E4M3, %2);",
    r"cvt\.rn\.(b?f16)x2": r"%0 = sim::narrow(\1, %1) << 16 | sim::narrow(\1, %2);",
    r"fma\.rn\.(b?f16)x2": r"%0 = sim::fma_pair(\1, %1, %2, %3);",
    r"prmt\.b32": "%0 = sim::permute(%1, 0, %2);",
    r"max\.NaN\.xorsign\.abs": "%0 = sim::larger_magnitudes(%1, %2);",
    r"max\.NaN": "%0 = %1 != %1 || %1 > %2 ? %1 : %2;",
    r"rcp\.approx": "%0 = 1 / %1;",
}
_STRING = r'"(?:[^"\\]|\\.)*"'


def translate(text):
    text = re.sub(r"extern __shared__ __align__\(\d+\) u8 (\w+)\[\];", r"u8* \1 = sim::block_shared;", text)
    text = re.sub(r"__shared__ (alignas\(\d+\))", r"\1 static", text)
    pieces, done = [], 0
    for start in re.finditer(r"\basm(?: volatile)?\(", text):
        end = _closing(text, start.end())
        pieces += text[done : start.start()], _statement(text[start.end() : end])
        done = text.index(";", end) + 1
    return "".join([*pieces, text[done:]])


def _closing(text, inside):
    """The place of the bracket that closes the one just before `inside`."""
    depth = 1
    for token in re.compile(rf"{_STRING}|[()]").finditer(text, inside):
        depth += {"(": 1, ")": -1}.get(token[0], 0)
        if not depth:
            return token.start()
    raise ValueError("a bracket is never closed")


def _statement(body):
    template = re.match(rf"(?:\s*{_STRING})*", body)
    ptx = "".join(string[1:-1] for string in re.findall(_STRING, template[0]))
    starts = [found.end() for found in re.compile(r'"[+=]?\w"\s*\(').finditer(body, template.end())]
    operands = [f"({body[start : _closing(body, start)]})" for start in starts]
    for pattern, meaning in _MEANINGS.items():
        if found := re.search(pattern, ptx):
            meaning = re.sub(r"\\(\d)", lambda group, found=found: _type_or_number(found[int(group[1])]), meaning)
            return "{ " + re.sub(r"%(\d+)", lambda place: operands[int(place[1])], meaning) + " }"
    raise ValueError(f"the simulator does not know {ptx!r}; add it to _MEANINGS")


def _type_or_number(word):
    return _TYPE.get(word, word)
