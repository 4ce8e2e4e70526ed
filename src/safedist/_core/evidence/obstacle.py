"""What holds up a trainer that waits for no other rank."""

from __future__ import annotations

from dataclasses import dataclass
from typing import List, Optional

PROMPT = "prompt"
DEBUGGER = "debugger"
COMPILER = "compiler"  # torch.compile
BUILD = "build"  # of a C++ extension
BUILD_LOCK = "build-lock"  # a file whose existence says that another process builds
FILE_LOCK = "file-lock"
FORKED_LOCK = "forked-lock"  # a lock in the memory of a forked child, which nothing can release
FILE = "file"
SOCKET = "socket"
CHILD = "child"

# What is being done with a file or a socket.
READING, WRITING, OPENING, LOOKING_UP = "reading", "writing", "opening", "looking up"
CONNECTING, ACCEPTING = "connecting", "accepting"


@dataclass
class Process:
    """A process on the host of the rank that tells of it."""

    pid: int
    #: The program's name. Its arguments may be secret.
    name: str
    parent: int
    #: Whether it, or a process below it, was seen to run.
    is_working: bool = False


@dataclass
class Obstacle:
    """One thing that a stack or /proc shows. What they do not show is left empty."""

    kind: str
    #: A path, or a socket's address.
    target: str = ""
    action: str = ""
    #: For a file on a network: the mount's type and folder.
    mount: str = ""
    #: For how long the thread is known to have slept in this one system call.
    seconds: float = 0.0
    #: Where the trainer waits for a child process: that child, of which the rest then speaks.
    child: Optional[Process] = None
    #: Who holds the lock. None unless a search for them has come to its end.
    holders: Optional[List[Process]] = None
