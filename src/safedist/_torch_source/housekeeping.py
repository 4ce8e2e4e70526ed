"""Threads and processes that keep running beside a script, by the names that the kernel shows."""

from __future__ import annotations

#: The store's server, NCCL's watchdog and heartbeat monitor, and the debugging server.
#: gloo's event loop wakes every 10 ms, and what it moves shows on its sockets.
_THREADS = ("pt_tcpstore", "pt_nccl_watchdg", "pt_nccl_heartbt", "pt_workerserver", "gloo_tcp_loop")
#: Plain "wandb" is its command line, which a script runs to get something done.
_PROCESSES = ("wandb-core", "wandb-service", "wandb-xpu", "wandb_internal")


def is_housekeeping_thread(name: str) -> bool:
    return name.startswith(_THREADS)


def is_logging_service(process_name: str) -> bool:
    return process_name.startswith(_PROCESSES)
