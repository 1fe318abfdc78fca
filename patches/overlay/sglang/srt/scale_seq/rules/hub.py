"""Why a download from Hugging Face failed."""

from __future__ import annotations

_DENIED = ("GatedRepoError", "RepositoryNotFoundError")


def failure(error: BaseException) -> str:
    """The library's own reason on one line, and the way out, with no full stop."""
    chain = [error]
    while (cause := chain[-1].__cause__) and cause not in chain:
        chain.append(cause)
    denied = next((each for each in chain if type(each).__name__ in _DENIED), None)
    reason = " ".join(str(denied or error).split()).rstrip(".")
    if denied:
        return f"{reason}. Check the name, or get access and log in with `hf auth login`"
    return f"{reason}. Check the connection to Hugging Face, and try again"
