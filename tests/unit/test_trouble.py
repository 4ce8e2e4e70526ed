"""What safedist logs when it fails itself."""

import json

from safedist._base.log import Log


def test_trouble_costs_one_warning_that_keeps_its_traceback(capfd):
    def fail():
        try:
            {}["inner"]
        except KeyError as error:
            raise OSError("GET /?token=0123456789") from error

    log = Log()
    log.configure("json")
    for _ in range(2):
        with log.guard("count"):
            fail()
    (entry,) = map(json.loads, capfd.readouterr().err.splitlines())
    assert "in fail\nKeyError: 'inner'" in entry["traceback"]
    assert entry["traceback"].endswith("in fail\nOSError: GET /?token=<redacted>\n")
    assert log.troubles() == [{name: entry[name] for name in ("topic", "message", "traceback")}]
