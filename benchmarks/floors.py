"""The least time that a card needs for a step in bf16."""

from dataclasses import dataclass

from benchmarks.shapes import HEAD_SIZE, Shape

_BF16_BYTES = 2


def _body_weights(shape: Shape) -> int:
    return shape.layers * sum(ins * outs for ins, outs in shape.projections.values())


@dataclass(frozen=True)
class Card:
    """What a device-to-device copy and a large bf16 matrix product reach on a GPU."""

    bytes_per_second: float
    flop_per_second: float

    def decode_ms(self, shape: Shape, context_rows: int) -> float:
        """One step, which reads the weights and the KV of the whole batch."""
        weights = _body_weights(shape) + shape.vocab_size * shape.hidden_size
        kv = context_rows * shape.layers * 2 * shape.kv_heads * HEAD_SIZE
        return 1e3 * _BF16_BYTES * (weights + kv) / self.bytes_per_second

    def prefill_ms(self, shape: Shape, rows: int) -> float:
        """One prompt: its arithmetic, or reading the weights where that takes longer."""
        causal_attention = 2 * shape.layers * shape.query_heads * HEAD_SIZE * rows**2
        flop = 2 * _body_weights(shape) * rows + causal_attention
        return max(1e3 * flop / self.flop_per_second, self.decode_ms(shape, 0))


# By the name that nvidia-smi prints. Any other card is reported without a floor.
CARDS = {
    "NVIDIA H100 80GB HBM3": Card(bytes_per_second=3.0e12, flop_per_second=798e12),
    "NVIDIA H200": Card(bytes_per_second=4.3e12, flop_per_second=788e12),
}
