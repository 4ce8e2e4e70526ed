"""A message in the forms that Slack, Discord and Teams take. A job's text stays text in each."""

from __future__ import annotations

import re
from typing import Any
from urllib.parse import urlsplit

from ..._base.secrets.redaction import redact
from ..._base.text import printable, shorten

#: Slack splits a longer message, and the second part would be outside the code block.
_LONGEST_TEXT = 3500
#: Discord refuses more than 2,000 characters, and Teams a card of more than 28 KB.
_LONGEST_ON_DISCORD, _MOST_LINES_ON_TEAMS = 2000, 60

# A service is known by its path, since each has several hosts.
_DISCORD = re.compile(r"/api(/v\d+)?/webhooks/\d+/")
_TEAMS_WORKFLOW = re.compile(r"/workflows/[^/]+/triggers/")


def chat_fields(url: str, text: str) -> dict[str, Any]:
    """The fields of a post to `url` that a chat shows. Every post has Slack's `text`."""
    path, plain = urlsplit(url).path, shorten(printable(redact(text)), _LONGEST_TEXT)
    if _DISCORD.match(path):
        return {
            "text": _code_block(_escaped(plain), _LONGEST_ON_DISCORD),  # for a URL with /slack
            "content": _code_block(plain, _LONGEST_ON_DISCORD),
            "allowed_mentions": {"parse": []},
        }
    fields: dict[str, Any] = {"text": _code_block(_escaped(plain), _LONGEST_TEXT)}
    if _TEAMS_WORKFLOW.search(path):
        card = {"contentType": "application/vnd.microsoft.card.adaptive", "content": _card(plain)}
        fields.update(type="message", attachments=[card])
    return fields


def _escaped(text: str) -> str:
    import html  # here, because its tables would cost every rank half a megabyte

    return html.escape(text, quote=False)


def _code_block(text: str, longest: int) -> str:
    """One code block, which nothing in `text` can close, and in which nobody is mentioned."""
    inside = text.replace("`", "'").replace("@", "@\N{ZERO WIDTH SPACE}")
    return f"```\n{shorten(inside, longest - 8)}\n```"


def _card(text: str) -> dict[str, Any]:
    """An Adaptive Card. A TextRun reads no Markdown, where the usual TextBlock would."""
    lines = [line for line in text.splitlines() if line.strip()][:_MOST_LINES_ON_TEAMS]
    runs = ({"type": "TextRun", "text": line, "fontType": "Monospace"} for line in lines)
    body = [{"type": "RichTextBlock", "spacing": "None", "inlines": [run]} for run in runs]
    return {"type": "AdaptiveCard", "version": "1.2", "msteams": {"width": "Full"}, "body": body}
