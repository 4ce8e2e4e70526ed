"""A job whose store has a process of its own, which a test can kill or freeze."""

import os
import time

import torch.distributed as dist

from harness import cues


def start(job, script, **values):
    """Start two ranks, and return the store's process. It is the job's first."""

    def server():
        store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]), 1, True)
        cues.give(f"serving {store.port}")
        time.sleep(600)

    job.write(server)
    store = job.start_script(env=job.master)
    job.wait_for(f"serving {job.port}")
    job.start(script, env={"TORCHELASTIC_USE_AGENT_STORE": "True"}, **values)
    return store
