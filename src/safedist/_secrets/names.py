"""What the name of a variable or of an option says about its value."""

from __future__ import annotations

import re

_HINTS_AT_SECRET = re.compile(
    r"TOKEN(?!IZ)|SECRET|PASS(WORD|WD|PHRASE|$|_)|CREDENTIAL|AUTH(?!OR)|AUTHORIZATION|KEY|WEBHOOK"
    r"|SESSION|COOKIE|_PWD$|_PAT$",
    re.I,
)
_SECRET = re.compile(
    r"(PASS(WORD|WD|PHRASE)|SECRET|TOKEN|CREDENTIALS?|AUTHORIZATION|WEBHOOK(_URL)?|._PWD"
    r"|(API|ACCESS|SECRET|PRIVATE)_?KEY|(^|_)(PASS|PAT|PW))S?(?<!TOKENS)(_?\d+)?$",
    re.I,
)
#: A name that ends in one of these gives a place or an identity, however random that looks.
_PUBLIC = re.compile(
    r"(^|_)(ID|IDS|UID|UUID|JOBID|RUN|EXPERIMENT|PROJECT|PARTITION|USER|\w*NAMES?"
    r"|HOSTS?|NODES?|NODELIST|ADDR|ADDRESS|IP|ENDPOINT|HCA|DEVICES"
    r"|DIR|FOLDER|ROOT|\w*PATH|FILE|OUT|OUTPUT|CHECKPOINT|RESUME"
    r"|VERSION|COMMIT|SHA|REVISION|BRANCH|IMAGE|TAG|MODEL|MODULE|ARCH|DATASET)$",
    re.I,
)
_BETWEEN_WORDS = re.compile(r"[-.]|(?<=[a-z])(?=[A-Z])")


def hints_at_secret(name: str) -> bool:
    """Also true of `--checkpoint-key` and `HF_TOKEN_PATH`, whose values are none."""
    return bool(_HINTS_AT_SECRET.search(_spelt(name)))


def declares_secret(name: str) -> bool:
    return bool(_SECRET.search(_spelt(name)))


def declares_public(name: str) -> bool:
    return bool(_PUBLIC.search(_spelt(name))) and not hints_at_secret(name)


def _spelt(name: str) -> str:
    return _BETWEEN_WORDS.sub("_", name)
