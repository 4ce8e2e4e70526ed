"""Posting a report or a notice to SAFEDIST_WEBHOOK, whose address no message may show."""

from __future__ import annotations

import os
import threading
from typing import Any

import tenacity

from ..._base.background import Background
from ..._base.codec import to_json
from ..._base.log import log
from ..._base.secrets.redaction import redact
from ..._base.text import printable, shorten
from ..._base.timing import CLOCK
from ..._findings.notice import Notice
from ..._findings.report import SCHEMA, Report

#: The time for all tries of one post. A process that is ending waits no longer for it.
DEADLINE = 3.0
#: Slack splits a longer message, and the second part would be outside the code block.
_LONGEST_TEXT = 3500
_FIELDS = ("kind", "cause", "culprits", "culprit_hosts", "summary", "advice", "path")


class _PostError(Exception):
    """A post has failed. The text never has the address."""


class _PassingError(_PostError):
    """A post has failed, and another try may succeed."""


class Webhook:
    """Owns the posts that are under way, on background threads. Any thread may call it."""

    def __init__(self, url: str, background: Background) -> None:
        self._url, self._background = url, background
        self._posts: list[tuple[threading.Event, float]] = []

    def post_report(self, report: Report, folder: str) -> None:
        """`folder` is the attempt's report folder, which has the job's name."""
        fields = {name: getattr(report, name) for name in _FIELDS}
        fields.update(summary=redact(report.summary), advice=redact(report.advice))
        self._post("failure", str(report), folder, fields)

    def post_notice(self, notice: Notice, folder: str) -> None:
        fields = {"kind": notice.kind, "summary": redact(notice.summary)}
        self._post("notice", str(notice), folder, fields)

    def wait(self) -> None:
        """Wait until each post is through, or its time is up."""
        for done, deadline in list(self._posts):
            done.wait(max(deadline - CLOCK.now(), 0))

    def _post(self, event: str, text: str, folder: str, fields: dict[str, Any]) -> None:
        job = os.path.basename(os.path.dirname(folder))
        message = {
            "text": f"safedist, job {job}: {text}",
            "unfurl_links": False,
            "schema": SCHEMA,
            "event": event,
            "job": job,
            **fields,
        }
        deadline = CLOCK.now() + DEADLINE
        if not self._posts or not self._posts[-1][0].is_set():
            self._background.add_thread()  # reports and hooks must not queue behind a post
        done = self._background.submit(lambda: self._deliver(message, deadline))
        self._posts = [*self._posts[-3:], (done, deadline)]

    def _deliver(self, message: dict[str, Any], deadline: float) -> None:
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(_PassingError),
            wait=tenacity.wait_exponential(multiplier=0.1, max=0.5),
            stop=tenacity.stop_after_delay(DEADLINE - 1),
            reraise=True,
        )
        try:
            body = to_json({**message, "text": as_chat_text(message["text"])}).encode()
            retrying(self._try_once, body, deadline)
        except _PostError as error:
            log.warn_once("webhook", f"could not post to SAFEDIST_WEBHOOK ({error}); carrying on")
        except Exception as error:
            log.trouble("send the alerts", error)

    def _try_once(self, body: bytes, deadline: float) -> None:
        # Here, because they load ssl, which few jobs need.
        from urllib import error as errors
        from urllib import request

        # It has no handler for redirects, which could lead to a host that the user never named.
        opener = request.OpenerDirector()
        for handler in (request.ProxyHandler, request.HTTPHandler, request.HTTPSHandler):
            opener.add_handler(handler())
        try:
            post = request.Request(self._url, body, {"Content-Type": "application/json"})
            with opener.open(post, timeout=max(deadline - CLOCK.now() - 0.2, 0.1)) as answer:
                status = answer.status
        except errors.URLError as error:
            raise _PassingError(type(error.reason).__name__) from None
        except Exception as error:
            # The post may have arrived, and a second one would show twice.
            raise _PostError(type(error).__name__) from None
        if status >= 300:
            raise (_PassingError if status == 429 or status >= 500 else _PostError)(
                f"HTTP {status}"
            )


def as_chat_text(text: str) -> str:
    """One code block, which nothing in `text` can close, and in which nobody is mentioned."""
    import html  # here, because its tables would cost every rank half a megabyte

    plain = shorten(printable(redact(text)), _LONGEST_TEXT)
    plain = plain.replace("`", "'").replace("@", "@\N{ZERO WIDTH SPACE}")
    return f"```\n{html.escape(plain, quote=False)}\n```"
