"""`cache_salt` and `extra_key` keep prefixes apart, whichever route and release they come by.

Some routes drop them, and 0.5.17 joins the two so that different pairs give one key. So they are
read from the body. The caches' key is then `extra_key`, after a digest of the salt.
"""

from __future__ import annotations

import hashlib
from typing import TYPE_CHECKING, Any

from sglang.srt.scale_seq import values
from sglang.srt.scale_seq.compat.releases import within
from sglang.srt.scale_seq.requests.embeds import KEY_PREFIX as _OF_EMBEDS

if TYPE_CHECKING:
    from sglang.srt.managers.tokenizer_manager import TokenizerManager

_FIELDS = ("cache_salt", "extra_key")
_OF_SALT = "cache_salt:"
_CACHES_TAKE_SALT = within(">=1.0.1")  # stored pages too


def settle_keys(
    manager: TokenizerManager, request: Any, body: dict[str, Any], num_prompts: int
) -> None:
    given = body if any(body.get(name) for name in _FIELDS) else vars(request)
    salts, keys = (_by_prompt(name, given.get(name), num_prompts) for name in _FIELDS)
    if not any(salts + keys):
        return
    if not hasattr(request, "return_logprob"):
        if manager.server_args.disable_radix_cache:
            return
        raise ValueError(
            "An embedding's prefix cannot be kept apart by cache_salt or extra_key; launch with "
            "--disable-radix-cache, under which no prefix is shared."
        )
    if any(key.startswith((_OF_EMBEDS, _OF_SALT)) for key in keys):  # it could pass for another's
        raise ValueError(f"extra_key must not start with {_OF_EMBEDS} or {_OF_SALT}")
    if not _CACHES_TAKE_SALT:
        keys = [_salted(salt, key) for salt, key in zip(salts, keys, strict=True)]
        salts = [""]
    request.extra_key, request.cache_salt = _as_field(keys), _as_field(salts)


def _by_prompt(name: str, value: Any, num_prompts: int) -> list[str]:
    if values.is_empty(value):
        value = ""
    found = [each or "" for each in value] if isinstance(value, list) else [value] * num_prompts
    if len(found) != num_prompts or not all(isinstance(each, str) for each in found):
        raise ValueError(f"{name} must be a string, or in a batch a list with one a prompt.")
    return found


def _salted(salt: str, key: str) -> str:
    if not salt:
        return key
    return _OF_SALT + hashlib.sha256(salt.encode(errors="surrogatepass")).hexdigest() + key


def _as_field(by_prompt: list[str]) -> Any:
    return by_prompt if len(set(by_prompt)) > 1 else by_prompt[0] or None
