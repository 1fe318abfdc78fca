"""GRPO on the CPU: a tiny Hidden Decoding model learns to answer a digit with the next one.

The server samples, and `transformers` trains. While it trains, the server holds no weights.
"""

import os
import tempfile
from typing import Any

import click
import torch

from scale_seq.models.modeling_qwen3_scale_seq import Qwen3ScaleSeqConfig, Qwen3ScaleSeqForCausalLM

DIGITS, SAMPLES, ANSWER_TOKENS = 8, 8, 2


def make_policy() -> Qwen3ScaleSeqForCausalLM:
    config = Qwen3ScaleSeqConfig(
        scale_seq_times=1,
        vocab_size=DIGITS,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=32,
        max_position_embeddings=64,
    )
    return Qwen3ScaleSeqForCausalLM(config)


def sample(engine: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Each digit's samples: ids [digits * samples, 1 + answer], and the answers' log-probs."""
    prompts = [[digit] for digit in range(DIGITS) for _ in range(SAMPLES)]
    sampling = {"max_new_tokens": ANSWER_TOKENS, "temperature": 1.0, "ignore_eos": True}
    answers = engine.generate(input_ids=prompts, sampling_params=sampling, return_logprob=True)
    scored = [answer["meta_info"]["output_token_logprobs"] for answer in answers]
    outputs = torch.tensor([[token for _, token, _ in row] for row in scored])
    logprobs = torch.tensor([[logprob for logprob, _, _ in row] for row in scored])
    return torch.cat([torch.tensor(prompts), outputs], dim=1), logprobs


def rewards_of(ids: torch.Tensor) -> torch.Tensor:
    """The share of an answer's tokens that count on from the token before."""
    return (ids[:, 1:] == (ids[:, :-1] + 1) % DIGITS).float().mean(dim=1)


def grpo_loss(logprobs: torch.Tensor, sampled: torch.Tensor, rewards: torch.Tensor) -> torch.Tensor:
    groups = rewards.view(DIGITS, SAMPLES)
    spread = groups.std(dim=1, keepdim=True) + 1e-6
    advantages = ((groups - groups.mean(dim=1, keepdim=True)) / spread).view(-1, 1)
    ratios = (logprobs - sampled).exp()
    return -torch.minimum(ratios * advantages, ratios.clamp(0.8, 1.2) * advantages).mean()


def send_weights(engine: Any, policy: torch.nn.Module) -> None:
    """The state dict has the extra tables, under the names that the server knows."""
    in_session = hasattr(engine, "begin_weight_update")
    if in_session:
        engine.begin_weight_update()
    success, message = engine.update_weights_from_tensor(list(policy.state_dict().items()))
    if in_session:
        engine.end_weight_update()
    if not success:
        raise click.ClickException(message)


def train(engine: Any, policy: torch.nn.Module, steps: int) -> None:
    optimizer = torch.optim.Adam(policy.parameters(), lr=3e-3)
    for step in range(1, steps + 1):
        ids, sampled = sample(engine)
        engine.release_memory_occupation()

        rewards = rewards_of(ids)
        logits = policy(input_ids=ids[:, :-1]).logits
        logprobs = logits.log_softmax(dim=-1).gather(-1, ids[:, 1:, None])[..., 0]
        optimizer.zero_grad()
        grpo_loss(logprobs, sampled, rewards).backward()
        optimizer.step()
        gap = (logprobs - sampled).abs().max().item()
        click.echo(f"step {step}: reward {rewards.mean():.2f}, log-probability gap {gap:.1e}")

        engine.resume_memory_occupation(["weights"])
        send_weights(engine, policy)
        engine.resume_memory_occupation(["kv_cache", "cuda_graph"])


@click.command()
@click.option("--steps", default=30, show_default=True, type=click.IntRange(1))
def main(steps: int) -> None:
    """Train a random model, and print each step's mean reward."""
    # sglang reads these when it is imported. They choose the CPU, and keep it on loopback.
    os.environ.update(SGLANG_USE_CPU_ENGINE="1", CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1")
    os.environ.update(SGLANG_HOST_IP="127.0.0.1", HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    from sglang import Engine  # type: ignore[attr-defined]  # mypy sees only the overlay

    torch.manual_seed(0)
    policy = make_policy()
    with tempfile.TemporaryDirectory() as folder:
        policy.save_pretrained(folder)
        with Engine(
            model_path=folder,
            device="cpu",
            enable_memory_saver=True,
            skip_tokenizer_init=True,
            max_total_tokens=1024,
            sleep_on_idle=True,
            random_seed=0,
        ) as engine:
            train(engine, policy, steps)


if __name__ == "__main__":
    main()
