"""`safedist report` says of a released version's files what that version has said of them."""

import json
import zipfile
from pathlib import Path

import pytest
from samples.record_jobs import summary_of

ARCHIVES = sorted((Path(__file__).parents[1] / "samples" / "plain-counts").glob("*.zip"))


@pytest.mark.parametrize("path", ARCHIVES, ids=lambda path: path.stem)
def test_the_verdict_the_culprits_and_the_waits_are_the_same(path, capsys):
    with zipfile.ZipFile(path) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    for pattern, expected in json.loads(files["expected.json"]).items():
        assert summary_of(files, pattern) == expected, pattern
        said = capsys.readouterr().err
        assert "skipped" not in said and "left out" not in said
