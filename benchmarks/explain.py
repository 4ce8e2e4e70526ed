"""How fast `safedist explain` reads a gigabyte: python benchmarks/explain.py"""

import os
import random
import subprocess
import sys
import time

from common import show

SIZE = 10**9
FAILURE = b"RuntimeError: CUDA out of memory. Tried to allocate 2.00 GiB\n"


def training(ending):
    chance = random.Random(0)
    line = "[rank{}]: epoch {} step {} loss {:.4f} top1_error {:.3f} time {:.2f}" + ending
    numbers = ((n % 8, n // 999, n, *(chance.random() for _ in range(3))) for n in range(50_000))
    return "".join(line.format(*row) for row in numbers).encode()


def prose():
    chance, letters = random.Random(0), "etaoinshrdlcumwfgypbvk"
    words = ["".join(chance.choices(letters, k=chance.randint(2, 9))) for _ in range(20_000)]
    return "".join(" ".join(chance.choices(words, k=14)) + "\n" for _ in range(40_000)).encode()


def read(block):
    began = time.monotonic()
    command = [sys.executable, "-m", "safedist", "explain"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        for _ in range(SIZE // len(block) + 1):
            process.stdin.write(block)
        with open(f"/proc/{process.pid}/status") as status:
            peak = next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
        assert b"a GPU ran out of memory" in process.communicate(FAILURE)[0]
    return f"{time.monotonic() - began:.1f} s, {peak / 1000:.0f} MB"


if __name__ == "__main__":
    os.environ["PYTHONDONTWRITEBYTECODE"] = ""
    logs = {"a training log": training("\n"), "with no newline": training(" ")}
    for name, block in {**logs, "text in which no line repeats": prose()}.items():
        show(f"1 GB, {name}", read(block), "20 s, 100 MB")
