"""The transformers model against the reference: one pass, and `generate`."""

import pytest
import torch
from transformers import DynamicCache

from support.checkpoints import write_checkpoint
from support.commands import YARN, edit_config, load, pad, prompts
from support.parity import assert_close
from support.reference import Reference, SwappedStreams

STREAMS = 3
GENERATE = {"max_new_tokens": 6, "eos_token_id": None, "return_dict_in_generate": True}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), STREAMS, pad_token_id=0)


@pytest.fixture(scope="module")
def reference(folder):
    return Reference(folder)


@pytest.fixture(scope="module", params=["sdpa", "eager"])
def model(folder, request):
    return load(folder, attn_implementation=request.param)


def distributions(model, ids, **options):
    return model(torch.tensor([ids]), **options).logits[0].log_softmax(-1)


@pytest.mark.parametrize(
    ("streams", "settings"),
    [
        (1, {}),
        (2, {"tie_word_embeddings": True, "attention_bias": True}),
        (4, {"rope_parameters": {**YARN, "rope_theta": 10.0}, "model_type": "qwen3"}),
        (
            8,
            {
                "rope_parameters": None,
                "rope_theta": 50.0,
                "rope_scaling": {"type": "linear", "factor": 8.0},
            },
        ),
    ],
)
def test_logits_are_the_references(tmp_path, streams, settings):
    folder, [ids] = write_checkpoint(tmp_path, streams, shards=2, **settings), prompts(21)
    assert_close(distributions(load(folder), ids), Reference(folder).distributions(ids))


def test_the_comparison_sees_swapped_streams(model, folder):
    [ids] = prompts(21)
    with pytest.raises(AssertionError):
        assert_close(distributions(model, ids), SwappedStreams(folder).distributions(ids))


def test_yarn_added_by_hand_keeps_the_base(tmp_path):
    folder, [ids] = write_checkpoint(tmp_path / "by hand", 2), prompts(21)
    edit_config(folder, rope_scaling=YARN)
    clean = write_checkpoint(tmp_path / "clean", 2, rope_parameters={**YARN, "rope_theta": 10.0})
    assert_close(distributions(load(folder), ids), Reference(clean).distributions(ids))


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_changes_nothing(model, reference, side):
    batch = prompts(5, 17, 1)
    inputs = pad(batch, side)
    for ids, logits, mask in zip(
        batch, model(**inputs).logits, inputs["attention_mask"], strict=True
    ):
        assert_close(logits[mask.bool()].log_softmax(-1), reference.distributions(ids))


@pytest.mark.parametrize("mask_type", [None, torch.float32])
def test_packed_sequences_do_not_see_each_other(model, reference, mask_type):
    first, second = prompts(7, 4)
    options = {"position_ids": torch.tensor([[*range(7), *range(4)]]), "use_cache": False}
    if mask_type:
        seen = torch.block_diag(torch.ones(7, 7), torch.ones(4, 4)).tril()
        options["attention_mask"] = (1 - seen)[None, None] * torch.finfo(mask_type).min
    expected = torch.cat([reference.distributions(first), reference.distributions(second)])
    assert_close(distributions(model, first + second, **options), expected)


def test_logits_to_keep_counts_tokens(model, reference):
    [ids] = prompts(9)
    expected, chosen = reference.distributions(ids), torch.tensor([0, 4])
    assert_close(distributions(model, ids, logits_to_keep=2), expected[-2:])
    assert_close(distributions(model, ids, logits_to_keep=chosen), expected[chosen])


def test_states_and_attentions_count_tokens(folder, reference):
    model, [ids] = load(folder, attn_implementation="eager"), prompts(9)
    output = model(torch.tensor([ids]), output_hidden_states=True, output_attentions=True)
    assert [tuple(x.shape) for x in output.hidden_states] == [(1, 9, 128)] * 3
    assert_close(output.hidden_states[-1][0], reference.states(ids))
    assert [tuple(x.shape) for x in output.attentions] == [(1, 4, 9, 9)] * 2
    assert_close(output.attentions[0].tril().sum(-1), torch.ones(1, 4, 9))
    assert_close(model.model(torch.tensor([ids]), return_dict=False)[0][0], reference.states(ids))


def test_embeddings_need_a_row_from_each_table(model, reference):
    [ids] = prompts(9)
    logits = model(inputs_embeds=model.model.embed(torch.tensor([ids]))).logits
    assert_close(logits[0].log_softmax(-1), reference.distributions(ids))
    with pytest.raises(ValueError, match=r"give \[batch, tokens, 3, 128\]"):
        model(inputs_embeds=model.get_input_embeddings()(torch.tensor([ids])))


def test_the_cache_counts_tokens(model, reference):
    [ids] = prompts(12)
    cache = model(torch.tensor([ids[:9]])).past_key_values
    assert cache.get_seq_length() == 9
    cache.crop(-4)
    expected = reference.distributions(ids)[5:]
    assert_close(distributions(model, ids[5:], past_key_values=cache), expected)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_cache": False},
        {"do_sample": True, "num_return_sequences": 2},
        {"cache_implementation": "static"},
        {"prefill_chunk_size": 4},
    ],
    ids=str,
)
def test_generate_on_a_padded_batch(model, reference, options):
    torch.manual_seed(0)
    batch = prompts(3, 11)
    output = model.generate(**pad(batch, "left"), **GENERATE, output_logits=True, **options)
    steps = torch.stack(output.logits, dim=1).log_softmax(-1)
    for index, new_ids in enumerate(output.sequences[:, 11:].tolist()):
        ids = batch[index // options.get("num_return_sequences", 1)] + new_ids
        assert_close(steps[index], reference.distributions(ids)[-7:-1])


def test_a_beams_score_is_its_log_probability(model, reference):
    batch = prompts(3, 11)
    beams = {"num_beams": 3, "num_return_sequences": 3, "length_penalty": 0, "output_scores": True}
    output = model.generate(**pad(batch, "left"), **GENERATE, **beams)
    for index, new_ids in enumerate(output.sequences[:, 11:].tolist()):
        expected = reference.logprobs(batch[index // 3] + new_ids)[-6:].sum()
        assert_close(output.sequences_scores[index], expected)


def test_a_second_turn_goes_on_from_the_cache(model, reference):
    first, second = prompts(7, 4)
    options = {**GENERATE, "output_logits": True, "past_key_values": DynamicCache()}
    ids = model.generate(**pad([first], "left"), **options).sequences[0].tolist() + second
    output = model.generate(**pad([ids], "left"), **options)
    expected = reference.distributions(output.sequences[0].tolist())[-7:-1]
    assert_close(torch.cat(output.logits).log_softmax(-1), expected)


def test_rejected_guesses_leave_the_cache(model):
    inputs = pad([prompts(5)[0] * 3], "left")
    guessed = model.generate(**inputs, max_new_tokens=8, prompt_lookup_num_tokens=3)
    assert torch.equal(guessed, model.generate(**inputs, max_new_tokens=8))
