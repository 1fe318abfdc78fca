"""A random checkpoint whose likeliest tokens are printable, so that its text can be read back."""

import json
import string

from transformers import PreTrainedTokenizerFast

from support.checkpoints import make_config, make_tensors, write_files, write_tokenizer
from support.reference import Reference

PRINTABLE = string.ascii_letters + string.digits + " ."


class Talker(Reference):
    """Writes the checkpoint, and is its reference."""

    def __init__(self, folder, streams, eos_ids=None):
        write_tokenizer(folder)
        self.folder, self.tokenizer = folder, PreTrainedTokenizerFast.from_pretrained(folder)
        config = make_config(streams)
        tensors = make_tensors(config)
        silent = sorted(set(range(config["vocab_size"])) - set(self.encode(PRINTABLE)))
        tensors["lm_head.weight"][silent] = 0
        write_files(folder, config, tensors)
        if eos_ids:
            (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": eos_ids}))
        super().__init__(folder)

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def chat_prompt(self, messages):
        return self.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=False
        )

    def greedy(self, prompt, num_tokens):
        ids = self.encode(prompt)
        for _ in range(num_tokens):
            ids.append(self.distributions(ids)[-1].argmax().item())
        return "".join(self.tokenizer.decode([token]) for token in ids[-num_tokens:])

    def score(self, prompt, continuation):
        """The log-probability of each token of `continuation`."""
        ids = self.encode(prompt + continuation)
        return self.logprobs(ids)[len(self.encode(prompt)) - 1 :].tolist()
