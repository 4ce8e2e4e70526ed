"""Finding running jobs, and getting their ranks' states."""

from __future__ import annotations

import contextlib
import glob
import os
import re
import secrets
import time
from dataclasses import dataclass
from time import monotonic
from typing import Any, Iterator, Sequence

from ..._base.codec import decode
from ..._base.errors import ConfigError
from ..._base.settings import DEFAULT_ROOT
from ..._core.evidence.pace import RankPace
from ..._core.snapshot import Presence, Snapshot
from ..._findings.offline import fill_in
from ..._system.boxes.folder import ANSWER_SCHEMA, REQUESTS
from ..readers.boxes import DAMAGE, Box, local_boxes
from ..readers.limits import ANSWER, check_groups, check_world_size, read_json

#: How long jobs have to notice a request, and then to answer it.
_TO_NOTICE, _TO_ANSWER = 3.0, 30.0
#: Files of other requests are removed when they are this old.
_STALE = 600.0
_OURS = re.compile(r"[0-9a-f]{16}\.(ask|\w+\.(wait|json))")


@dataclass
class Reply:
    """The states of one running job's ranks."""

    #: Where the job would write its report, which names it.
    folder: str
    #: As the job's `StatusServer` collects them, with the snapshots and paces parsed.
    ranks: list[dict[str, Any]]
    #: False if the job did not answer, and this host's black boxes were read instead.
    answered: bool = True


def ask(roots: Sequence[str], default_root: str) -> list[Reply]:
    """Ask the jobs that report to `roots`; with none, those on this host or else the default's."""
    local: dict[str, list[Box]] = {}
    for box in local_boxes(roots):
        local.setdefault(box.report_folder, []).append(box)
    local = {folder: boxes for folder, boxes in local.items() if any(b.is_in_use for b in boxes)}
    places = sorted({os.path.dirname(box.stem) for boxes in local.values() for box in boxes})
    places += roots
    if not roots and not local:
        places.append(default_root)
    request = secrets.token_hex(8)
    with contextlib.ExitStack() as stack:
        stems = [
            stem
            for place in places
            if (stem := stack.enter_context(_leave_request(place, request)))
        ]
        replies = _collect(stems, set(local))
    for folder in local.keys() - {reply.folder for reply in replies}:
        replies += _from_boxes(folder, local[folder])
    return sorted(replies, key=lambda reply: reply.folder)


@contextlib.contextmanager
def _leave_request(place: str, request: str) -> Iterator[str]:
    """Leave a request, and afterwards no trace. Yields its stem, or "" if it cannot be written."""
    folder, made = os.path.join(place, REQUESTS), []
    stem = os.path.join(folder, request)
    try:
        try:
            for path in _missing_down_to(folder):
                with contextlib.suppress(FileExistsError):
                    os.mkdir(path, 0o700)
                    made.append(path)
            os.close(os.open(stem + ".ask", os.O_WRONLY | os.O_CREAT, 0o600))
        except OSError:
            stem = ""
        yield stem
    finally:
        for path in glob.glob(os.path.join(glob.escape(folder), "*")):
            with contextlib.suppress(OSError):
                is_over = request in path or time.time() - os.stat(path).st_mtime > _STALE
                if is_over and _OURS.fullmatch(os.path.basename(path)):
                    os.unlink(path)
        # Another asker may have made the report folder, and have found it in use.
        spare = [place] if os.path.basename(place) == DEFAULT_ROOT else []
        for path in (folder, *spare, *reversed(made)):
            with contextlib.suppress(OSError):
                os.rmdir(path)


def _missing_down_to(path: str) -> list[str]:
    return [] if os.path.exists(path) else [*_missing_down_to(os.path.dirname(path)), path]


def _collect(stems: Sequence[str], expected: set[str]) -> list[Reply]:
    began, replies = monotonic(), {}
    while stems:
        paths = [path for stem in stems for path in glob.glob(glob.escape(stem) + ".*.*")]
        for path in paths:
            if path.endswith(".json") and path not in replies:
                replies[path] = _read(path)
        waited = monotonic() - began
        has_all = bool(replies) and expected <= {reply.folder for reply in replies.values()}
        patience = (
            _TO_ANSWER if len(paths) > len(replies) else _TO_NOTICE / 2 if has_all else _TO_NOTICE
        )
        if waited >= patience:
            break
        time.sleep(0.05)
    return list(replies.values())


def _read(path: str) -> Reply:
    try:
        answer = read_json(path, ANSWER)
        if answer["schema"] > ANSWER_SCHEMA:
            raise ValueError(f"it has schema {answer['schema']}")
        check_world_size(len(answer["ranks"]))
        ranks = [{**e, "snapshot": decode(Snapshot, e["snapshot"])} for e in answer["ranks"]]
        for entry in ranks:
            entry["pace"] = entry.get("pace") and decode(RankPace, entry["pace"])
        check_world_size(max((entry["snapshot"].rank + 1 for entry in ranks), default=0))
        check_groups(entry["snapshot"] for entry in ranks)
        return Reply(str(answer["folder"]), ranks)
    except DAMAGE as error:
        raise ConfigError(
            f"the job's answer cannot be read ({error}). Ask as the job's user, and with the "
            "safedist that it runs."
        ) from None


def _from_boxes(folder: str, boxes: Sequence[Box]) -> list[Reply]:
    seen = {box.rank: snapshot for box in boxes if (snapshot := box.as_it_is_now())}
    if all(
        s.presence == Presence.DEAD or (s.gone and s.presence == Presence.LIVE)
        for s in seen.values()
    ):
        return []  # it has ended meanwhile
    ranks = fill_in(seen, max(box.world_size for box in boxes))
    return [Reply(folder, [{"snapshot": snapshot} for snapshot in ranks], answered=False)]
