"""A reference that rounds K and V to 4 bits as the server does. It shares no code with it."""

import random

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask
from transformers.models.qwen3.modeling_qwen3 import rotate_half

from support.parity import Gap

FLAG = "--kv-cache-dtype int4"
# The slightest noise moves some value to the next of its 16 steps, and that moves others. These
# are about twice what the reference differs from itself under noise of float32's size, and of
# bfloat16's on the softer checkpoint. No rounding gives a mean of 0.11, and 0.07 on that one.
ON_CPU = Gap(mean=0.025, largest=0.2)
ON_GPU = Gap(mean=0.06, largest=0.5)
WITH_FP8_WEIGHTS = Gap(mean=0.1, largest=0.7)


def hadamard(size):
    signs = [[(-1) ** (i & j).bit_count() for i in range(size)] for j in range(size)]
    return torch.tensor(signs) / size**0.5


def rounded(x):
    low, high = 0.97 * x.amin(-1, keepdim=True), 0.97 * x.amax(-1, keepdim=True)
    step, low = ((high - low) / 15).bfloat16().float(), low.bfloat16().float()
    return ((x - low) / step).nan_to_num().round().clamp(0, 15) * step + low


def _attend(module, q, k, v, *args, **options):
    if module.basis is None:
        module.seen = q[0].double(), k[0].double()
    else:
        mean, there, back, rotation = module.basis
        k, v = rounded((k - mean) @ there) @ back, rounded(v @ rotation) @ rotation
    return sdpa_attention_forward(module, q, k, v, *args, **options)


AttentionInterface.register("int4_kv", _attend)
AttentionMaskInterface.register("int4_kv", sdpa_mask)


def _covariance(*weighted):
    whole = sum(share * x.T @ x / len(x) for share, x in weighted)
    steady = whole.diag().view(2, -1).mean(0).repeat(2)
    return (whole + steady.diag()) / 2 / steady.mean() + 1e-4 * torch.eye(len(whole))


def _basis(q, k, token_frequencies, context):
    counts = torch.arange(4096)
    offsets = 64 * (1 + context / 64) ** (counts.double() * (1 + 5**0.5) / 2).frac() - 64
    angles, rows = torch.outer(offsets, token_frequencies).repeat(1, 2), counts % (k.shape[1] - 1)
    far_q, far_k = (x[:, 1 + rows] for x in (q, k))
    far_q, far_k = (x * angles.cos() + rotate_half(x) * angles.sin() for x in (far_q, far_k))
    means, matrices, rotation = [], [], hadamard(k.shape[2])
    for queries, keys, first in zip(far_q.chunk(len(k)), far_k, k[:, :1], strict=True):
        mean = 0.7 * keys.mean(0) + 0.3 * first
        root = torch.linalg.cholesky(_covariance((0.7, keys - mean), (0.3, first - mean)))
        u, values, _ = torch.linalg.svd(root.T @ _covariance((1, queries.flatten(0, 1))) @ root)
        means.append(mean)
        matrices.append(root.T.inverse() @ u @ (values**0.25).diag() @ u.T @ rotation.double())
    there = torch.stack(matrices)
    return torch.stack(means).float(), there.float(), there.inverse().float(), rotation


def calibrate(reference, context=None):
    """Each layer's basis, which `round_kv` can give to a reference with other weights."""
    model, rng = reference.model, random.Random(0)
    attentions = [layer.self_attn for layer in model.model.layers]
    round_kv(reference, [None] * len(attentions))
    count = min(512, 2048 // reference.streams)
    reference.states([int(model.config.vocab_size ** rng.random()) for _ in range(count)])
    frequencies = model.model.rotary_emb.inv_freq.double() * reference.streams
    context = context or model.config.max_position_embeddings
    return [_basis(*vars(each).pop("seen"), frequencies, context) for each in attentions]


def round_kv(reference, bases=None):
    bases = bases or calibrate(reference)
    reference.model.set_attn_implementation("int4_kv")
    for layer, basis in zip(reference.model.model.layers, bases, strict=True):
        layer.self_attn.basis = basis
    return reference


def with_a_kv_head_each(reference):
    """The same model, in which no two query heads share a KV head."""
    for layer in reference.model.model.layers:
        attention = layer.self_attn
        for linear in (attention.k_proj, attention.v_proj):
            heads = linear.weight.data.unflatten(0, (-1, attention.head_dim))
            linear.weight.data = heads.repeat_interleave(attention.num_key_value_groups, 0).flatten(
                0, 1
            )
        attention.num_key_value_groups = 1
    return reference
