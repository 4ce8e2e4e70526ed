"""Posting a report or a notice to SAFEDIST_WEBHOOK, whose address no message may show."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from typing import Any

import tenacity

from ..._base.background import Background
from ..._base.codec import to_json
from ..._base.log import log
from ..._base.secrets.redaction import redact
from ..._base.timing import CLOCK
from ..._base.version import __version__
from ..._findings.notice import Notice
from ..._findings.report import SCHEMA, Report
from .chats import chat_fields

#: A process that is ending waits no longer for a post.
DEADLINE = 3.0
_PER_TRY = DEADLINE - 0.2
#: Seconds to wait after a 429 that names none, as Slack takes one post a second, and at most.
_USUAL_WAIT, _LONGEST_WAIT = 1.0, 120.0
#: Discord's front end refuses Python's own User-Agent.
_HEADERS = {"Content-Type": "application/json", "User-Agent": f"safedist/{__version__}"}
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
        #: The time before which the server wants no post.
        self._not_before = 0.0

    def post_report(self, report: Report, folder: str) -> None:
        """`folder` is the attempt's report folder, which has the job's name."""
        fields = {name: getattr(report, name) for name in _FIELDS}
        fields.update(summary=redact(report.summary), advice=redact(report.advice))
        self._post("failure", str(report), folder, fields)

    def post_notice(self, notice: Notice, folder: str) -> None:
        fields = {"kind": notice.kind, "summary": redact(notice.summary)}
        self._post("notice", str(notice), folder, fields)

    def wait(self) -> None:
        """Wait until each post is through, or has had its `DEADLINE`."""
        for done, deadline in list(self._posts):
            if not done.wait(max(deadline - CLOCK.now(), 0)) and self._not_before > deadline:
                _warn("it asks for a wait, and the job is ending")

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
        if not self._posts or not all(done.is_set() for done, _ in self._posts):
            self._background.add_thread()  # reports and hooks must not queue behind a post
        done = self._background.submit(lambda: self._deliver(message, deadline))
        self._posts = [*self._posts[-3:], (done, deadline)]

    def _deliver(self, message: dict[str, Any], deadline: float) -> None:
        began = CLOCK.now()

        def is_over(_: object) -> bool:
            """Only the server's own request for a wait allows tries after the deadline."""
            if self._not_before > CLOCK.now():
                return self._not_before > began + _LONGEST_WAIT
            return CLOCK.now() > deadline - 1

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(_PassingError),
            wait=tenacity.wait_exponential(multiplier=0.1, max=0.5),
            stop=is_over,
            reraise=True,
        )
        try:
            body = to_json({**message, **chat_fields(self._url, message["text"])}).encode()
            retrying(self._try_once, body)
        except _PostError as error:
            _warn(str(error))
        except Exception as error:
            log.trouble("send the alerts", error)

    def _try_once(self, body: bytes) -> None:
        if (left := self._not_before - CLOCK.now()) > _LONGEST_WAIT:
            raise _PostError("it asks for a long wait")
        CLOCK.sleep(max(left, 0))
        # Here, because they load ssl, which few jobs need.
        from urllib import error as errors
        from urllib import request

        # It has no handler for redirects, which could lead to a host that the user never named.
        opener = request.OpenerDirector()
        for handler in (request.ProxyHandler, request.HTTPHandler, request.HTTPSHandler):
            opener.add_handler(handler())
        try:
            post = request.Request(self._url, body, _HEADERS)
            with opener.open(post, timeout=_PER_TRY) as answer:
                status, retry_after = answer.status, answer.headers.get("Retry-After", "")
        except errors.URLError as error:
            raise _PassingError(type(error.reason).__name__) from None
        except Exception as error:
            # The post may have arrived, and a second one would show twice.
            raise _PostError(type(error).__name__) from None
        if status == 429 or status >= 500:
            seconds = _seconds_asked_for(retry_after) or _USUAL_WAIT * (status == 429)
            self._not_before = CLOCK.now() + seconds
            raise _PassingError(f"HTTP {status}")
        if status >= 300:
            raise _PostError(f"HTTP {status}")


def _warn(reason: str) -> None:
    log.warn_once("webhook", f"could not post to SAFEDIST_WEBHOOK ({reason}); carrying on")


def _seconds_asked_for(retry_after: str) -> float:
    """The wait in a Retry-After header, which has seconds or a date."""
    from email.utils import parsedate_to_datetime

    with contextlib.suppress(ValueError):
        return max(0.0, float(retry_after))
    with contextlib.suppress(ValueError, TypeError):
        return max(0.0, parsedate_to_datetime(retry_after).timestamp() - time.time())
    return 0.0
