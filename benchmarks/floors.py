"""The least time that a card needs for a step of the 8B shape in bf16."""

from dataclasses import dataclass

from benchmarks import shapes

_BF16_BYTES = 2
_QUERY_WIDTH = shapes.QUERY_HEADS * shapes.HEAD_SIZE
_KV_WIDTH = shapes.KV_HEADS * shapes.HEAD_SIZE
_BODY_WEIGHTS = (
    shapes.LAYERS * shapes.HIDDEN_SIZE * (2 * _QUERY_WIDTH + 2 * _KV_WIDTH + 3 * shapes.MLP_SIZE)
)
_WEIGHT_BYTES = _BF16_BYTES * (_BODY_WEIGHTS + shapes.VOCAB_SIZE * shapes.HIDDEN_SIZE)
_KV_BYTES_PER_ROW = _BF16_BYTES * shapes.LAYERS * 2 * _KV_WIDTH


@dataclass(frozen=True)
class Card:
    """What a device-to-device copy and a large bf16 matrix product reach on a GPU."""

    bytes_per_second: float
    flop_per_second: float

    def decode_ms(self, context_rows: int) -> float:
        """One step, which reads the weights and the KV of the whole batch."""
        return 1e3 * (_WEIGHT_BYTES + context_rows * _KV_BYTES_PER_ROW) / self.bytes_per_second

    def prefill_ms(self, rows: int) -> float:
        """One prompt: its arithmetic, or reading the weights where that takes longer."""
        causal_attention = 2 * shapes.LAYERS * _QUERY_WIDTH * rows**2
        flop = 2 * _BODY_WEIGHTS * rows + causal_attention
        return max(1e3 * flop / self.flop_per_second, self.decode_ms(0))


# By the name that nvidia-smi prints. Any other card is reported without a floor.
CARDS = {
    "NVIDIA H100 80GB HBM3": Card(bytes_per_second=3.0e12, flop_per_second=798e12),
    "NVIDIA H200": Card(bytes_per_second=4.3e12, flop_per_second=788e12),
}
