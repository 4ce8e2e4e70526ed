"""The shapes of harmless values. None is looked up on disk, since a file system can hang."""

from __future__ import annotations

import re

#: Shorter values, such as "1" or "true", would be blanked all over an ordinary message.
SHORTEST = 8

_PATH_CHARACTERS = re.compile(r"[\w./:+=~*%-]+|/[\w.-]+/[\w./:+=~*%@#$-]+")
_PATH_START = re.compile(r"(?:~\w*|\.\.?|/[\w.-]+|[\w.-]{3,})/|/[a-z\d_.-]+$")
#: It has slashes too, but hardly a word after the first.
_BASE64 = re.compile(
    r"(?!/(?:[a-z]{3}|[A-Z][a-z]{3})[a-z\d]*/)(?=(?:[^A-Z]*[A-Z]){4})[A-Za-z\d+/=]{20,}"
)
_SUFFIX_OR_DOMAIN = re.compile(r"\.[a-z]{1,11}\d?(?::\d+)?$")

_OF_PASSWORDS = re.compile(r"[!#$&?`\\]|.\^|[;|%*~<>)\]}][A-Za-z]|@(?![\w-]+\.\w)")
_HASH = re.compile(r"(?<![a-z\d])(?=\d*[a-f])(?=[a-f]*\d)[a-f\d]{12}|\d{20}", re.I)
#: As in 3x224x224, 1e5 and 20240101T1200.
_INSIDE_NUMBER = re.compile(r"(?<=\d)[xeT](?=\d)")
_CHUNK = re.compile(r"[A-Za-z\d]+")
_RUN = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
#: As in sup3rs3cret, and in base32.
_DIGITS_AMONG_LETTERS = re.compile(r"[a-z]\d+[a-z]{2,}\d|^(?=[A-Z\d]{16})[A-Z]*\d+[A-Z]+\d")


def is_path(value: str) -> bool:
    """Also true of a file's name with its suffix, and of a host's with its domain."""
    has_form = _PATH_START.match(value) or _SUFFIX_OR_DOMAIN.search(value)
    return bool(has_form and _PATH_CHARACTERS.fullmatch(value) and not _BASE64.fullmatch(value))


def is_readable(value: str) -> bool:
    """Whether it is made of words and numbers, as Llama-3.1-8B and Qwen2ForCausalLM are.

    A generated string changes between digits, capitals and small letters every few characters.
    A name does so seldom, for the words that it has.
    """
    if _OF_PASSWORDS.search(value) or _HASH.search(value):
        return False
    chunks = _CHUNK.findall(_INSIDE_NUMBER.sub("-", value))
    if any(len(chunk) >= 10 and _DIGITS_AMONG_LETTERS.search(chunk) for chunk in chunks):
        return False
    runs = [run.lower() for chunk in chunks for run in _RUN.findall(chunk)]
    letters = [run for run in runs if run.isalpha()]
    words = [run for run in letters if _is_word(run)]
    if any(len(run) >= 12 and not _is_word(run) for run in letters):
        return False
    return len(runs) - len(chunks) <= 2 + sum(map(len, words)) // 4


def _is_word(letters: str) -> bool:
    vowels, rare = (sum(map(letters.count, kind)) for kind in ("aeiouy", "jqxz"))
    return 3 <= len(letters) <= 24 and 5 * vowels >= len(letters) and rare <= 1 + vowels // 5
