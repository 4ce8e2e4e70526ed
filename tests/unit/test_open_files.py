"""Writing out the files that a script has left open."""

import threading
from concurrent.futures import ThreadPoolExecutor

from safedist._system.python import open_files


def test_an_open_file_is_flushed(tmp_path):
    with open(tmp_path / "metrics", "w") as file:
        file.write("rows")
        open_files.flush_all()
        assert (tmp_path / "metrics").read_text() == "rows"


def test_a_thread_that_fills_tuples_meanwhile_comes_to_no_harm():
    stop = threading.Event()

    def fill():
        while not stop.is_set():
            assert len(tuple(number for number in range(1000))) == 1000

    with ThreadPoolExecutor(1) as pool:
        filling = pool.submit(fill)
        for _ in range(5):
            open_files.flush_all()
        stop.set()
        filling.result()
