"""Invents what a model generates in a dry run: a text that ends just at its length limit."""

from __future__ import annotations

from typing import Any

from oomcast.common.errors import OomcastError
from oomcast.common.messages.text import text

WORD = " the"
tokenizers: list[Any] = []  # of the trainers that generate their batches, the latest last


def trainers_tokenizer() -> Any:
    """The tokenizer to use where the model is on a server, and so is not known."""
    if not tokenizers:
        raise OomcastError(text("virtual.vllm_unmodelled", name="VLLMClient"))
    return tokenizers[-1]


def completion(tokenizer: Any, length: int) -> list[int]:
    """Return `length` token ids, of which the last ends the text.

    One ordinary word is repeated, so that the text is as long again when a reward model tokenizes
    it. It must end properly, since a trainer may leave a truncated completion out of its update.
    """
    word = tokenizer.encode(WORD, add_special_tokens=False)[-1]
    end = word if tokenizer.eos_token_id is None else tokenizer.eos_token_id
    return [word] * (length - 1) + [end]
