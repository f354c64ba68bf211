"""Removes home folders and secrets from text that is meant to be passed on."""

from __future__ import annotations

import re

_HIDDEN = "REDACTED"
_SECRET_NAME = r"(?:token|secret|password|passwd|api[_-]?key|access[_-]?key|wandb[_-]?key)"
_HOME = r"(?i)(?:\b[a-z]:)?[\\/]{1,2}(?:home\d?|users)[\\/]{1,2}[^\\/\s'\"`]+"
_TOKEN_PREFIX = r"\b(?:hf_|sk-|gh[pousr]_|github_pat_|glpat-|xox[abp]-|wandb_v1_)"
_RULES = (
    (_HOME + r"|(?<![\w.])/root(?![\w.-])", "~"),
    (_TOKEN_PREFIX + r"(?=[\w-]*[A-Z\d])[A-Za-z\d][\w-]{15,}", _HIDDEN),
    (r"\bAKIA[A-Z\d]{16}\b|(?<![\w/])[a-f\d]{40}(?![\w/])|\beyJ[\w-]{10,}\.[\w.-]+", _HIDDEN),
    (rf"(?i)(--[\w-]{{0,40}}{_SECRET_NAME}['\",]* +['\"]?)(?!-)[^\s'\"`]+", rf"\1{_HIDDEN}"),
    (rf"(?i)({_SECRET_NAME}['\"]?(?:=|: ?)['\"]?|bearer )[^\s'\"`&,]+", rf"\1{_HIDDEN}"),
    (r"(?<=://)[^/\s@]{1,300}@", f"{_HIDDEN}@"),
)


def redact(words: str) -> str:
    for pattern, replacement in _RULES:
        words = re.sub(pattern, replacement, words)
    return words
