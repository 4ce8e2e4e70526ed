"""What one release has stored, every later one must open. `samples` has one file per version."""

import gzip
import json
from pathlib import Path

import pytest

from safedist._base.files import write_private
from safedist._commands.readers.boxes import read_report, read_state
from safedist._core.snapshot import Presence
from safedist._findings.report import render_full
from safedist._system.boxes import blackbox
from safedist._system.boxes.replay import replay
from safedist._system.proc import procfs

SAMPLES = Path(__file__).parents[1] / "samples"
BOX = gzip.decompress((SAMPLES / "black-box-1.gz").read_bytes())
#: The plain counts of a position or a wait, which are read as bounds.
PLAIN_COUNTS = {"counter", "reached", "owes_backward", "skewed", "transfers"}
PLAIN_COUNTS |= {"first", "last", "counted"}
RENAMED = {"firm": "blocks_script"}


def is_kept(stored, opened):
    """A later release may add fields."""
    if isinstance(stored, dict):
        stored = {RENAMED.get(key, key): value for key, value in stored.items()}
        keys = stored.keys() - PLAIN_COUNTS
        return all(key in opened and is_kept(stored[key], opened[key]) for key in keys)
    if isinstance(stored, list):
        return len(stored) == len(opened) and all(map(is_kept, stored, opened))
    return stored == opened


def test_a_report_of_schema_1_opens_whole():
    stored = json.loads((SAMPLES / "report-1.json").read_text())
    report, damage = read_report(stored)
    assert is_kept(stored, report.to_dict())
    assert damage == []
    before, after = stored["ranks"][0], read_state(report.ranks[0])
    counter, (wait,) = before["positions"]["world"]["counter"], before["waits"]
    assert after.positions["world"].collectives == (counter, counter)
    assert after.waits[0].span == (wait["first"], wait["last"])
    assert after.waits[0].needs[0][:2] == ("collectives", wait["last"])
    assert (report.kind, report.culprits) == ("rank-died", [1])
    assert "==== Rank 2 (node-0" in render_full(report)


def test_the_warnings_of_a_stored_state_become_announcements():
    stored = json.loads((SAMPLES / "report-1.json").read_text())["ranks"][0]
    (said,) = read_state({**stored, "warnings": {"world": "the calls differ"}}).announcements
    assert (said.kind, said.text) == ("completed-mismatch", "the calls differ")


def test_a_report_with_fields_of_a_later_release_opens_whole():
    def extended(record):
        return {**record, "temperature": 80}

    stored = json.loads((SAMPLES / "report-1.json").read_text())
    ranks = [
        {
            **extended(state),
            **{k: list(map(extended, state[k])) for k in ("waits", "calls", "frames")},
        }
        for state in stored["ranks"]
    ]
    later = {**extended(stored), "ranks": ranks}
    assert read_report(later) == read_report(stored)


@pytest.mark.parametrize("garbled", [{"stacks": [[1]]}, {"here": 1}, {"stacks": [[]]}])
def test_a_trail_that_points_nowhere_is_refused(garbled):
    state = json.loads((SAMPLES / "report-1.json").read_text())["ranks"][0]
    trail = {
        "places": [state["calls"][-1]["site"]],
        "stacks": [[0]],
        "marks": [{"op": "barrier", "group": "world", "stack": 0, "count": 1}],
    }
    assert read_state({**state, "trail": trail}).trail.stack(0)[0].line > 0
    with pytest.raises(ValueError, match="garbled"):
        read_state({**state, "trail": {**trail, **garbled}})


def test_a_black_box_of_version_1_opens_whole():
    contents = blackbox.parse(BOX)
    snapshot = replay(contents, Presence.DEAD, contents.heartbeat)
    assert (snapshot.rank, snapshot.step, snapshot.facts["backend"]) == (1, 4, "gloo")
    assert [call.op for call in snapshot.calls] == [
        *("init", "wrap_ddp", "DDP's constructor"),
        *["DDP step"] * 4,
    ]
    assert snapshot.calls[-1].site.line == 13


def test_a_black_box_that_is_cut_short_keeps_its_calls():
    assert len(blackbox.parse(BOX[: blackbox.SLOT_STARTS[5]]).entries) == 4


@pytest.mark.parametrize(
    ("data", "says"),
    [(b"", "not a safedist"), (BOX[:8] + b"\x09" + BOX[9:], "format 9; upgrade")],
    ids=["empty", "newer"],
)
def test_what_cannot_be_read_says_why(data, says):
    with pytest.raises(ValueError, match=says):
        blackbox.parse(data)


def test_a_write_that_fails_leaves_no_draft(tmp_path):
    (tmp_path / "report.txt").mkdir()
    with pytest.raises(IsADirectoryError):
        write_private(str(tmp_path / "report.txt"), "text")
    assert [path.name for path in tmp_path.iterdir()] == ["report.txt"]


@pytest.mark.parametrize(
    ("text", "kills"),
    [
        ("low 0\nmax 9\noom 3\noom_kill 2\noom_group_kill 0\n", 2),
        ("oom_kill_disable 0\nunder_oom 0\noom_kill 1\n", 1),
        ("oom_kill_disable 0\n", None),
    ],
    ids=["cgroup 2", "cgroup 1", "old kernel"],
)
def test_the_kernels_count_of_kills(tmp_path, text, kills):
    (tmp_path / "events").write_text(text)
    assert procfs.oom_kills(str(tmp_path / "events")) == kills


def test_a_black_box_with_fields_of_a_later_release_opens_whole():
    contents = blackbox.parse(BOX)
    expected = replay(contents, Presence.DEAD, contents.heartbeat)
    state = contents.state["snapshot"]
    records = [state, contents.identity["snapshot"], *state["positions"].values()]
    for record in (*records, *(entry.description for entry in contents.entries)):
        record["temperature"] = 80
    assert replay(contents, Presence.DEAD, contents.heartbeat) == expected
