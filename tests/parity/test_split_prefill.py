"""`forward_split_prefill` gives what one whole forward pass does, wherever the layers are cut."""

import itertools
from types import SimpleNamespace

import pytest
import torch

from support import loading
from support.checkpoints import SHAPE, write_checkpoint
from support.embeds import SoftReference
from support.parity import assert_close

STREAMS, LAYERS = 4, 3
PROMPTS = [[5, 9, 200, 31, 7], [88, 2, 140]]
IDS = list(itertools.chain(*PROMPTS))


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("split")
    checkpoint = write_checkpoint(folder / "model", STREAMS, num_hidden_layers=LAYERS)
    with loading.single_rank(checkpoint, folder):
        yield *loading.load(checkpoint), SoftReference(checkpoint)


class Prefill:
    """The two prompts as one batch, over an empty pool."""

    def __init__(self, config, **fields):
        from sglang.srt.model_executor import forward_context as contexts
        from sglang.srt.model_executor.forward_batch_info import (
            CaptureHiddenMode,
            ForwardBatch,
            ForwardMode,
        )
        from sglang.srt.scale_seq.attention.sdpa import SdpaBackend

        lengths, heads = [len(prompt) for prompt in PROMPTS], STREAMS * SHAPE["num_key_value_heads"]
        self.kv = torch.zeros(LAYERS, 2, 16, heads, SHAPE["head_dim"])
        slots = torch.arange(16).view(2, 8)
        runner = SimpleNamespace(
            model_config=config,
            server_args=SimpleNamespace(tp_size=1, enable_deterministic_inference=False),
            device="cpu",
            dtype=torch.float32,
            kv_cache_dtype=torch.float32,
            page_size=1,
            token_to_kv_pool=SimpleNamespace(
                head_num=heads, head_dim=config.head_dim, get_kv_buffer=self.kv.__getitem__
            ),
            req_to_token_pool=SimpleNamespace(req_to_token=slots),
        )
        self.batch = ForwardBatch(
            forward_mode=ForwardMode.EXTEND,
            batch_size=2,
            input_ids=torch.tensor(IDS),
            positions=torch.cat([torch.arange(length) for length in lengths]),
            req_pool_indices=torch.arange(2),
            out_cache_loc=torch.cat([row[:n] for row, n in zip(slots, lengths, strict=True)]),
            seq_lens=torch.tensor(lengths),
            seq_lens_cpu=torch.tensor(lengths),
            seq_lens_sum=len(IDS),
            extend_seq_lens=torch.tensor(lengths),
            extend_seq_lens_cpu=lengths,
            capture_hidden_mode=CaptureHiddenMode.NULL,
            **fields,
        )
        self.inputs = (self.batch.input_ids, self.batch.positions, self.batch)
        backend = SdpaBackend(runner)
        backend.init_forward_metadata(self.batch)
        self.context = contexts.forward_context(contexts.ForwardContext(attn_backend=backend))

    def whole(self, model):
        with self.context:
            return model(*self.inputs).next_token_logits

    def split(self, model, cuts, **options):
        with self.context:
            *earlier, last = [
                model.forward_split_prefill(*self.inputs, interval, **options)
                for interval in itertools.pairwise([0, *cuts, LAYERS])
            ]
        assert earlier == [None] * len(cuts)
        return last.next_token_logits


def assert_predicts(logits, reference, prompts):
    assert_close(
        logits.log_softmax(-1), torch.stack([reference.distributions(p)[-1] for p in prompts])
    )


@pytest.mark.parametrize("cuts", [(), (1,), (2,), (1, 2)], ids=str)
def test_the_same_logits_and_kv(loaded, cuts):
    model, config, reference = loaded
    whole, split = Prefill(config), Prefill(config)
    logits = split.split(model, cuts)
    assert torch.equal(logits, whole.whole(model)) and torch.equal(split.kv, whole.kv)
    assert_predicts(logits, reference, PROMPTS)


def test_from_embeddings(loaded):
    model, config, reference = loaded
    soft = [reference.soften(prompt) for prompt in PROMPTS]
    embeds = torch.tensor(reference.embeds(soft[0] + soft[1]))
    assert_predicts(Prefill(config).split(model, [1], input_embeds=embeds), reference, soft)
    second = Prefill(config, replace_embeds=embeds[5:], replace_positions=torch.arange(5, 8))
    assert_predicts(second.split(model, [1]), reference, [PROMPTS[0], soft[1]])
