"""Credentials that the text around them, or their own form, gives away."""

from __future__ import annotations

import re

from .values import SHORTEST, Value, declares_secret, is_path, is_readable, secrets_among

REDACTED = "<redacted>"

_PASSWORD = r"pass(?:word|wd|phrase)"
_WORD = rf"(?:token|secret|key|{_PASSWORD}|credentials?|auth|authorization|signature|sig|cookie)"
#: The last word of a name: in api_key, apiKey and APIKEY, but not in monkey.
_NAME = rf"(?:(?<![a-z])|(?<=api)|(?<=access)|(?<=pg)|(?-i:(?<=[a-z])(?=[A-Z][a-z]))){_WORD}"
_QUOTE = r"""\\?["']"""
_BARE = r"""[^\s&"'\\,;)]"""
_LONG = f"{{{SHORTEST},}}"
#: In each, the first group stays and the rest of the match is the secret.
_PATTERNS = [
    re.compile(pattern, re.I)
    for pattern in (
        # https://user:password@host
        r"(://)[^/\s]+(?=@)",
        # Authorization: Bearer ...
        rf"(\bbearer\s)(?=\S{{0,40}}[\d._-]\w){_BARE}{_LONG}",
        r"""(\b(?:authorization|cookie): ?)[^\s"'\\{][^\n"'\\]*""",
        rf"""(\bauthorization{_QUOTE}(?: ?:|\] ?=) ?{_QUOTE})[^\n"'\\]+""",
        # auth=("user", "...") and HTTPBasicAuth("user", "..."), also in a dict or in JSON
        rf"""((?:auth|credentials)(?:{_QUOTE}\]?)? ?[=:]? ?[(\[]{_QUOTE}[^\n"'\\]*{_QUOTE}, ?"""
        rf"""{_QUOTE})[^\n"'\\]+""",
        # wandb login ..., also as a list of arguments
        rf"(\blogin(?: |{_QUOTE}, ?{_QUOTE}))(?=[a-z-]*\d)[\w-]{{20,}}",
        # The address of a chat's webhook is its password.
        rf"((?:hooks\.slack\.com/\w+|/api/webhooks|\.webhook\.office\.com)/){_BARE}+",
        rf"(/services/)(?-i:T[A-Z\d]+/B[A-Z\d]+/){_BARE}+",
        # Server=db;Pwd=...;
        r"""(; ?(?:pwd|password)=)(?![/{$])[^\s;"'\\]+""",
        # key="...", "key": "...", environ["KEY"] = "...", key: str = "..."
        rf"""({_NAME}(?:{_QUOTE} ?: ?|(?:{_QUOTE}\]|: str)? ?= ?)[bru]?{_QUOTE})[^\s"'\\]{_LONG}""",
        rf"""({_PASSWORD}(?:{_QUOTE}\]?)? ?[:=] ?[bru]?{_QUOTE})[^\n"'\\]+""",
        # --token ..., also as a list of arguments
        rf"(--[\w-]{{0,40}}?{_NAME}(?: +(?:{_QUOTE})?|{_QUOTE}, ?{_QUOTE}))(?!-){_BARE}{_LONG}",
        rf"(--[\w-]{{0,40}}?{_PASSWORD}(?:[ =]|{_QUOTE}, ?{_QUOTE}))(?!-){_BARE}+",
        rf"((?<![\w-])(?:-u|--user)(?: |{_QUOTE}, ?{_QUOTE})[\w.@-]+:)(?!\d+\b){_BARE}+",
        # The programs that take a password after a short option, such as sshpass -p ...
        rf"(\b(?:sshpass|mysql\w*|mongo\w*|redis-cli|login)\b[^\n]{{0,200}}?(?<![\w-])(?-i:-[pa])"
        rf"(?: |{_QUOTE}, ?{_QUOTE})?)(?![\d]+\b|[-{{$]){_BARE}+",
        # ?token=..., --token=... and TOKEN=..., but not the code in token=args.token or token=get()
        rf"({_NAME}=)(?!(?-i:[a-z_]+(?:\.[a-z_]+)+)(?!{_BARE})|[\w.]+[(\[]){_BARE}{_LONG}",
        # X-Api-Key: ... and api_key: ..., but not "unexpected key: ..."
        rf"((?:(?<=-){_WORD}|api_?key|(?<=_)token|secret|{_PASSWORD}): )"
        rf"(?![\w.]+[(\[]){_BARE}{_LONG}",
        # Tokens that show what they are: Hugging Face's, GitHub's, AWS's, JSON web tokens, ...
        r"()(?-i:\b(?:hf_[A-Za-z0-9]{30,}|gh[opsu]_\w{30,}|github_pat_\w{30,}|A[KS]IA[A-Z0-9]{16}"
        r"|(?:sk|glpat|xox[abp])-[\w-]{20,}|eyJ[\w-]{10,}(?:\.[\w-]+)*))",
    )
]
#: After such a name, in any layout, only the value's shape tells a credential from code or prose.
_AFTER_NAME = re.compile(
    rf"((?:{_NAME}|(?<![a-z])(?:pwd|pat|pass))(?:{_QUOTE})?"
    rf"(?:[ \t]{{0,40}}(?:=>|[:=])[ \t]{{0,40}}| is | )(?:{_QUOTE})?)([\w+/.~-]{_LONG}=*)",
    re.I,
)
#: A string that is given a name, as in pw="..." and "pw": "...".
_NAMED_STRING = re.compile(
    rf"""((?<![\w-])([\w-]{{1,64}})(?:{_QUOTE}\]?)? ?[:=] ?[bru]?{_QUOTE})([^\s"'\\]+)"""
)
#: Between the lines of a key: a newline, also escaped, indentation, and the quotes of source code.
_GAP = r"""(?:\\{1,4}[nr]|[\s"',|]){0,80}"""
_PRIVATE_KEY = re.compile(
    r"(-----BEGIN [A-Z\d ]{0,20}PRIVATE KEY(?: BLOCK)?-----)"
    rf"(?:{_GAP}(?:[A-Za-z\d+/=]{{16,}}|(?:Proc-Type|DEK-Info|Version|Comment): [^\n\\]*))+"
    rf"(?:{_GAP}[A-Za-z\d+/=]{{1,15}}(?={_GAP}(?:=\S{{4}}{_GAP})?-----END))?"
)


def blank_private_keys(text: str) -> str:
    return _PRIVATE_KEY.sub(rf"\1{REDACTED}", text)


def blank_patterns(text: str) -> str:
    for pattern in _PATTERNS:
        text = pattern.sub(rf"\1{REDACTED}", text)
    return _NAMED_STRING.sub(_blank_as_variable, _AFTER_NAME.sub(_blank_unless_harmless, text))


def _blank_as_variable(match: re.Match[str]) -> str:
    """A name that declares a secret in the environment does so in a text too."""
    before, name, value = match.groups()
    is_secret = declares_secret(name) and value in secrets_among([Value(name, value)])
    return before + REDACTED if is_secret else match.group()


def _blank_unless_harmless(match: re.Match[str]) -> str:
    before, value = match.groups()
    return match.group() if is_readable(value) or is_path(value) else before + REDACTED
