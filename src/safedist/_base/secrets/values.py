"""Which of the values in a process's environment and arguments may be secrets.

A value is a secret unless it is known to be harmless: by its shape, by its name, or because it is
part of a path that the process was given. A name that declares a secret overrules all but a path.
"""

from __future__ import annotations

import re
from functools import lru_cache
from typing import Iterable, Iterator, NamedTuple, Sequence
from urllib.parse import unquote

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

#: Shorter values, such as "1" or "true", would be blanked all over an ordinary message.
SHORTEST = 8

_PATH_CHARACTERS = re.compile(r"[\w./:+=~*%-]+|/[\w.-]+/[\w./:+=~*%@#$-]+")
_PATH_START = re.compile(r"(?:~\w*|\.\.?|/[\w.-]+|[\w.-]{3,})/|/[a-z\d_.-]+$")
#: Base64 has slashes as a path has, but hardly a word after the first.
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

#: A part of a list, of JSON, of a command line or of a query, with its name if it has one.
_TERM = re.compile(r"""(?:([\w.-]{1,64})(?:=(?!=)|["']: ?|: )["']?)?([^\s"',;&?{}\[\]()]+)""")
_ASSIGNMENT = re.compile(r"[+-]{0,2}([A-Za-z_][\w.-]{0,63})=([^=].*)", re.S)
_URL = re.compile(
    r"([a-z][a-z\d+]{0,20})://(?:([^\s/]*|[^\s/:@]*:(?!\d+/)[^\s@]*)@)?([^\s/?]*)([^\s?]*)\??(\S*)"
)
_STRUCTURED = re.compile(r"""\s|^[{\[]+["']|^[\w.-]{3,}=[^=]""")
#: A password may have a slash or a dot, too.
_SURE_PATH = re.compile(r"^[~.]*/|/.*\.[a-z]+$")
_IDENTIFIER = re.compile(r"[a-z_./]+|\d+")
#: A tokenizer's <|endoftext|>, or a switch.
_NO_CREDENTIAL = re.compile(r"<[|/_a-z]+>|\[[A-Z_]+\]|disabled|required|optional", re.I)


def hints_at_secret(name: str) -> bool:
    """Whether a name sounds secret, as even `--checkpoint-key` and `HF_TOKEN_PATH` do."""
    return bool(_HINTS_AT_SECRET.search(_spelt(name)))


def declares_secret(name: str) -> bool:
    return bool(_SECRET.search(_spelt(name)))


def declares_public(name: str) -> bool:
    return bool(_PUBLIC.search(_spelt(name))) and not hints_at_secret(name)


def _spelt(name: str) -> str:
    return _BETWEEN_WORDS.sub("_", name)


def is_path(value: str) -> bool:
    """Whether it looks like a path, a file's name with its suffix, or a host's with its domain."""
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


class Value(NamedTuple):
    """A variable, or an argument with the option before it."""

    name: str
    text: str


class _Parts(NamedTuple):
    declared: set[str]
    unknown: set[str]
    public: set[str]


def values_in(arguments: Sequence[str]) -> Iterator[Value]:
    option = ""
    for argument in arguments:
        if assignment := _ASSIGNMENT.fullmatch(argument):
            yield Value(*assignment.groups())
        if not assignment or declares_secret(option):
            yield Value("" if argument.startswith("--") else option, argument)
        option = argument.lstrip("-") if argument.startswith("-") and not assignment else ""


def secrets_among(values: Iterable[Value]) -> set[str]:
    found = _Parts(set(), set(), set())
    for value in values:
        for all_of_kind, some in zip(found, _parts_of(value)):
            all_of_kind.update(some)
    return found.declared | (found.unknown - found.public)


@lru_cache(maxsize=4096)
def _parts_of(value: Value) -> _Parts:
    """Split a value into secret, unknown and public parts.

    A message may quote only a part of a value, such as the password of a URL.
    """
    name, text, parts = value.name, value.text.strip(), _Parts(set(), set(), set())
    for url in _URL.finditer(text):
        _add_url(name, url, parts)
    if _is_declared(name, text) and not _URL.fullmatch(text):
        parts.declared.add(text)
    rest = _URL.sub(" ", text)
    _add_terms(name, rest, parts)
    # Punctuation cuts a generated password into terms that are too short to tell by.
    has_both_cases = rest.lower() != rest != rest.upper()
    if has_both_cases and not parts.public and not _STRUCTURED.search(rest):
        _add_term(name, rest, parts)
    return parts


def _add_url(name: str, url: re.Match[str], parts: _Parts) -> None:
    scheme, login, host, path, query = url.groups("")
    user, _, password = login.partition(":")
    parts.declared.update(filter(_stands_out, (password, unquote(password))))
    _add_term("", user, parts)
    _add_terms("", query, parts)
    parts.public.add(host.partition(":")[0])
    if declares_secret(name):
        # HTTP libraries name the host and the path apart.
        ends = (url.group(), path, path.rpartition("/")[2], query)
        parts.declared.update(end for end in ends if len(end) >= SHORTEST and not end.isalpha())
    for step in path.split("/"):
        # A path on the web can be a password. One in a bucket is only a path.
        _add_term("" if scheme.startswith(("http", "ws")) else "path", step, parts)


def _add_terms(name: str, text: str, parts: _Parts) -> None:
    for own_name, term in _TERM.findall(text):
        if _is_declared(own_name, term):
            parts.declared.add(term)
        _add_term(own_name or name, term, parts)
        if own_name and not is_readable(own_name):
            _add_term(name, f"{own_name}={term}", parts)


def _add_term(name: str, term: str, parts: _Parts) -> None:
    if len(term) < SHORTEST or _NO_CREDENTIAL.fullmatch(term):
        return
    if is_path(term) or declares_public(name):
        parts.public.update([term, *re.split("[/:]", term)])
    elif not is_readable(term):
        # As in user:password.
        pieces = (piece for piece in re.split("[:@]", term) if len(piece) >= SHORTEST)
        parts.unknown.update([term, *(p for p in pieces if not (is_readable(p) or is_path(p)))])


def _is_declared(name: str, text: str) -> bool:
    if not _stands_out(text) or _NO_CREDENTIAL.fullmatch(text):
        return False
    if declares_secret(name):
        return not (is_path(text) and _SURE_PATH.search(text))
    # A variable's KEY is mostly a credential, and an option's mostly that of a dict.
    is_key = name.endswith(("KEY", "AUTH"))
    is_name = is_path(text) and ("/" in text or is_readable(text))
    return is_key and not (is_name or _IDENTIFIER.fullmatch(text))


def _stands_out(password: str) -> bool:
    """Whether it can be told from the words and numbers of a message: hunter2 can, admin cannot."""
    is_mixed = not (password.isalpha() or password.isdigit())
    return len(password) >= (6 if is_mixed else SHORTEST)
