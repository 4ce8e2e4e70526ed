"""Where the black boxes go, and whose the launcher's files are."""

import os

import pytest

from safedist._job.sinks import agent_files
from safedist._system.proc import mounts


@pytest.mark.parametrize(
    ("path", "is_remote"),
    [
        ("/tmp", False),
        ("/scratch/me/tmp", True),
        ("/scratch/local/a", False),
        ("/scratchy", False),
        ("/my data/tmp", True),
    ],
)
def test_a_folder_is_judged_by_the_innermost_mount_that_holds_it(tmp_path, path, is_remote):
    (tmp_path / "mounts").write_text(
        "overlay / fuse.fuse-overlayfs rw 0 0\n"
        "server:/scratch /scratch lustre rw 0 0\n"
        "/dev/nvme0n1 /scratch/local ext4 rw 0 0\n"
        "server:/data /my\\040data nfs4 rw 0 0\n"
    )
    assert mounts.is_on_network(path, str(tmp_path / "mounts")) == is_remote


def test_a_ranks_subprocess_does_not_write_to_its_launcher(monkeypatch):
    monkeypatch.setattr(os, "environ", {"SAFEDIST_MAILBOX": "/agent"})
    agent_files.claim_launcher_files()
    assert agent_files.AgentFiles.of_this_process().folder == "/agent"
    monkeypatch.setattr(os, "getpid", lambda: -1)
    assert agent_files.AgentFiles.of_this_process().folder == ""
