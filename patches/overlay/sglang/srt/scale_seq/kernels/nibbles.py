"""Codes of 4 bits, as both weights and KV hold them.

In a vector, word w of 16 bits has the codes of the w-th feature of each quarter, lowest bits first.
So a quarter comes out of the words with no exchange between threads. An int32 beside them holds two
bfloat16: a scale, and above it what is added.
"""

import triton
import triton.language as tl

IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def halves(pairs: tl.tensor) -> tl.tuple:
    low, high = pairs << 16, pairs & -0x10000
    return low.to(tl.float32, bitcast=True), high.to(tl.float32, bitcast=True)


@triton.jit
def quarter(
    words: tl.tensor, pairs: tl.tensor, INDEX: tl.constexpr, IS_SCALED: tl.constexpr
) -> tl.tensor:
    """`code * scale + added`, rounded once to bfloat16, or else `128 + code + added`."""
    if IS_INTERPRETED:
        codes = ((words >> 4 * INDEX) & 15).to(tl.float32)
        scale, added = halves(pairs)
        values = codes * scale + added if IS_SCALED else 128 + codes + added
    else:  # two at a time. 0x430N is 128 + N, and Ampere has only fma in bfloat16.
        scaled: tl.constexpr = "fma.rn.bf16x2 x, x, one, less; fma.rn.bf16x2 $0, x, scale, added;"
        code: tl.constexpr = (
            "{ .reg .b16 low, high; .reg .b32 x, one, less, scale, added; mov.b32 {low, high}, $2;"
            + "mov.b32 scale, {low, low}; mov.b32 added, {high, high};"
            + f"mov.b32 one, 0x3F803F80; mov.b32 less, 0xC300C300; shr.b32 x, $1, {4 * INDEX};"
            + "lop3.b32 x, x, 0x000F000F, 0x43004300, 0xEA;"
            + (scaled if IS_SCALED else "fma.rn.bf16x2 $0, x, one, added;")
            + "}"
        )
        values = tl.inline_asm_elementwise(code, "=r,r,r,r", [words, pairs], tl.bfloat16, True, 2)
    return values


@triton.jit
def quarters(x: tl.tensor) -> tl.tuple:
    """Of each row."""
    even, odd = tl.split(x.reshape(x.shape[0], 2, 2, x.shape[1] // 4).permute(0, 3, 1, 2))
    a, c = tl.split(even)
    b, d = tl.split(odd)
    return a, b, c, d


@triton.jit
def whole(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tensor:
    joined = tl.join(tl.join(a, c), tl.join(b, d)).permute(0, 2, 3, 1)
    return joined.reshape(a.shape[0], 4 * a.shape[1])


@triton.jit
def dequantised(words: tl.tensor, pairs: tl.tensor) -> tl.tensor:
    """All four quarters of each row, scaled."""
    a, b = quarter(words, pairs, 0, True), quarter(words, pairs, 1, True)
    return whole(a, b, quarter(words, pairs, 2, True), quarter(words, pairs, 3, True))
