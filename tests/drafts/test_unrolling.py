"""What training computes for every chain at once is what a draft computes for each."""

import random

import pytest
import torch
from safetensors.torch import load_file, save_file

from support import drafts
from support.commands import read_config
from support.reference import Reference
from support.speculation import prompt_of_words


def unrolled(tmp_path, variant):
    from scale_seq.drafts import samples
    from sglang.srt.scale_seq.speculation.drafts.eagle3.formats import Layout
    from sglang.srt.scale_seq.speculation.drafts.eagle3.network import Network

    target = Reference(drafts.write_target(tmp_path / "model", 2, num_hidden_layers=4))
    folder = drafts.write_eagle3(tmp_path / "draft", **drafts.VARIANTS.get(variant, {}))
    layout = Layout.read(read_config(folder), 4)
    stored = load_file(folder / "model.safetensors")
    network = Network(layout, layout.from_stored(stored), "cpu", torch.float32)
    stored.pop("embed_tokens.weight", None)
    torch.testing.assert_close(layout.to_stored(network.tensors(torch.bfloat16)), stored)

    texts = [(prompt_of_words(random.Random(n), n), start) for n, start in ((33, 5), (21, 1))]
    for index, (ids, start) in enumerate(texts):
        tensors = {"token_ids": torch.tensor(ids)}
        tensors["hidden_states"] = target.tapped(ids, [*layout.tapped_layers, 4])
        save_file(
            tensors, tmp_path / f"training-{index}.safetensors", {"prompt_tokens": str(start)}
        )
    found = samples.Samples(tmp_path, 301)
    found.refresh()
    (batch,) = samples.batches(samples.group(found.training(), 100), "cpu")
    return network, target.tables[0], batch, texts, drafts.Eagle3Reference(folder, target)


@pytest.mark.parametrize("variant", ["eagle3", *drafts.VARIANTS])
def test_each_pass_is_the_references(tmp_path, variant):
    from scale_seq.drafts.unrolling import unroll

    network, table, batch, texts, reference = unrolled(tmp_path, variant)
    passes, first_row = torch.stack(list(unroll(network, table, batch))), 0
    for ids, start in texts:
        for newest in range(start, len(ids) - 2):
            wanted = reference.logits(ids[: newest + 1], 3, forced=ids[newest + 1 :])
            found = [passes[place, first_row + newest - start + place] for place in range(3)]
            torch.testing.assert_close(torch.stack(found), wanted, atol=1e-4, rtol=0)
        first_row += len(ids) - start
    assert first_row == passes.shape[1]


def test_the_steps_are_those_that_a_server_would_take(tmp_path):
    from scale_seq.drafts.unrolling import accepted_lengths, unroll

    network, table, batch, texts, reference = unrolled(tmp_path, "eagle3")
    best = torch.stack([logits.argmax(-1) for logits in unroll(network, table, batch)])
    wanted = []
    for ids, start in texts:
        known = start + 1
        while known < len(ids):
            hits = [a == b for a, b in zip(reference(ids[:known], 3), ids[known:], strict=False)]
            count = [*hits, False].index(False)
            wanted += [count] if count < len(hits) or count == 3 else []
            known += count + 1
    assert max(wanted) > 0
    assert accepted_lengths(network.target_ids[best], batch) == wanted
