"""Opening a page in headless Chromium."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
needs_browser = pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium")
_QUIET = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --hide-scrollbars --disable-dev-shm-usage"
)


def _open(page, flag, dark, size):
    command = [CHROMIUM, *_QUIET.split(), "--host-resolver-rules=MAP * ~NOTFOUND", flag]
    command += [f"--user-data-dir={page.parent}/profile", "--window-size={},{}".format(*size)]
    command += [f"--blink-settings=preferredColorScheme={int(not dark)}"]
    command += ["--no-sandbox"] * (os.geteuid() == 0)
    return subprocess.run(
        [*command, page.as_uri()], capture_output=True, text=True, timeout=120, check=True
    ).stdout


def screenshot(page, target, dark=False, size=(1160, 1500)):
    _open(page, f"--screenshot={target}", dark, size)


def evaluate(page, expression, dark=False, size=(1160, 900)):
    """The value of a JavaScript expression in a copy of the page, in which any script may run."""
    text = re.sub(r'<meta http-equiv="Content-Security-Policy"[^>]*>', "", page.read_text("utf-8"))
    probe = f"document.documentElement.innerText = JSON.stringify({expression})"
    copy = page.with_name("probed.html")
    copy.write_text(f"{text}<script>onload = () => {{ {probe} }}</script>", "utf-8")
    dumped = _open(copy, "--dump-dom", dark, size)
    return json.loads(html.unescape(re.search(r"<html[^>]*>(.*)</html>", dumped, re.S).group(1)))
