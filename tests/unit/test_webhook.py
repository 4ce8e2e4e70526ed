"""Posting to a server on loopback, and the settings for alerts."""

import email.utils
import json
import sys
import time
import types

import pytest

import safedist
from harness import servers
from harness.processes import wait_until
from safedist._base import log
from safedist._base.background import Background
from safedist._base.settings import read_settings
from safedist._findings.notice import Notice
from safedist._findings.report import Report
from safedist._job.sinks import webhook
from safedist._job.sinks.chats import chat_fields
from safedist._job.sinks.files import write_termination_message


@pytest.mark.parametrize(
    ("statuses", "tries", "warning"),
    [
        ((429,), 2, None),
        (((429, "3600"),), 1, "HTTP 429"),
        ((404,), 1, "HTTP 404"),
        ((302,), 1, "HTTP 302"),
        ((None,), 1, "timeout"),
    ],
)
def test_a_post_is_repeated_only_if_that_can_help(monkeypatch, statuses, tries, warning):
    said, background = [], Background()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(log.log, "warn_once", lambda topic, text: said.append(text))
    with servers.chat(*statuses) as chat:
        hook = webhook.Webhook(chat.url, background)
        hook.post_notice(Notice("long-wait", "rank 0 waits"), "/reports/7/attempt-0")
        hook.wait()
        deadline = time.monotonic() + 60
        while warning and not said and time.monotonic() < deadline:
            time.sleep(0.05)
        background.stop()
    assert len(chat.posts) == tries
    assert [warning.lower() in text.lower() for text in said] == [True] * bool(warning)
    assert "hush" not in str(said)


def test_a_post_that_cannot_be_made_costs_a_warning(monkeypatch):
    said, background = [], Background()
    # As when a script has an html.py of its own.
    monkeypatch.setitem(sys.modules, "html", types.ModuleType("html"))
    monkeypatch.setattr(log.log, "trouble", lambda task, error: said.append(task))
    with servers.chat() as chat:
        webhook.Webhook(chat.url, background).post_notice(Notice("stall", "idle"), "/7/attempt-0")
        wait_until(lambda: said, "the warning")
        background.stop()
    assert (said, chat.posts) == (["send the alerts"], [])


@pytest.mark.parametrize(
    ("retry_after", "least"),
    [(None, 1), ("0.3", 0.3), ("4", 4), ("date", 1), ("nan", 1), ("soon", 1)],
)
def test_a_post_waits_as_long_as_the_server_asks(monkeypatch, retry_after, least):
    background = Background()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    began = time.monotonic()
    if is_date := retry_after == "date":
        retry_after, least = email.utils.formatdate(time.time() + 4, usegmt=True), 3
    with servers.chat((429, retry_after)) as chat:
        webhook.Webhook(chat.url, background).post_notice(Notice("stall", "idle"), "/7/attempt-0")
        wait_until(lambda: len(chat.requests) == 2, "the second try")
        background.stop()
    (first, headers), (second, _) = chat.requests
    assert second - (began if is_date else first) >= least
    assert headers["User-Agent"] == f"safedist/{safedist.__version__}"


HOSTILE = "``` <!channel> <@U1> @everyone <http://x|y> \x1b[2J" + "a<\n" * 9000


def test_text_from_the_job_stays_text_on_slack():
    (text,) = chat_fields("https://chat.example/services/T0/B0/hush", HOSTILE).values()
    inside = text[3:-3]
    assert text == f"```{inside}```" and len(text) < 4000
    assert [mark for mark in ("`", "<", ">", "@e", "@U", "\x1b") if mark in inside] == []


@pytest.mark.parametrize("path", ["api/webhooks/12/hush", "api/v10/webhooks/12/hush/slack"])
def test_discord_gets_its_own_field_within_its_limit(path):
    fields = chat_fields(f"https://chat.example/{path}", HOSTILE)
    for text in (fields["content"], fields["text"]):
        assert len(text) <= 2000 and text.count("`") == 6 and "@everyone" not in text
    assert "a<" in fields["content"] and fields["allowed_mentions"] == {"parse": []}


def test_a_workflow_of_teams_gets_a_card_that_reads_no_markdown():
    url = "https://chat.example/workflows/ab12/triggers/manual/paths/invoke?sig=hush"
    fields = chat_fields(url, HOSTILE)
    (attachment,) = fields["attachments"]
    assert fields["type"] == "message" and len(json.dumps(fields)) < 28_000
    assert attachment["contentType"] == "application/vnd.microsoft.card.adaptive"
    runs = [run for block in attachment["content"]["body"] for run in block["inlines"]]
    assert {run["type"] for run in runs} == {"TextRun"} and runs[1]["text"] == "a<"


@pytest.mark.parametrize(
    "url", ["hooks.example/hush", "file:///hush", "https://a:hush@b/", "https://a/hush hush"]
)
def test_a_bad_webhook_is_refused_and_not_shown(url):
    with pytest.raises(safedist.ConfigError, match="https://host/path") as caught:
        read_settings({"SAFEDIST_WEBHOOK": url})
    assert "hush" not in str(caught.value)


@pytest.mark.parametrize("umask", ["rw", "089", "777", "-1"])
def test_a_bad_umask_is_refused(umask):
    with pytest.raises(safedist.ConfigError, match=f"'{umask}'.*027"):
        read_settings({"SAFEDIST_UMASK": umask})


def test_bad_hooks_are_refused():
    with pytest.raises(safedist.ConfigError, match=r"write on_notice\(save\)"):
        safedist.on_notice(None)
    with pytest.raises(safedist.ConfigError, match="once for each hook"):
        safedist.on_abort(print, print)


def test_the_termination_message_fits_and_needs_its_file(monkeypatch, tmp_path):
    path, report = tmp_path / "log", Report("unknown", [], "first", "", ["é" * 5000])
    monkeypatch.setenv("SAFEDIST_TERMINATION_LOG", str(path))
    write_termination_message(report)
    assert not path.exists()
    path.touch()
    write_termination_message(report)
    assert path.read_text("utf-8").startswith("safedist: first") and path.stat().st_size <= 4096
