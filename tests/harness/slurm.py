"""A real SLURM with three nodes, in namespaces of its own, which end with it."""

import os
import shutil
import socket
import subprocess
import sys

import pytest

NODES = ("node-a", "node-b", "node-c")
_SIZE = "CPUs=64 RealMemory=1000000"
_NAMESPACES = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
_CONFIG = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MessageTimeout=60
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1
ReturnToService=2
KillWait=10
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
PartitionName=all Nodes=ALL Default=YES PriorityTier=1 GraceTime=20
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""
_RUN = """\
set -e
ip link set lo up
ip address add 127.0.0.2/8 dev lo  # with 127.0.0.1 alone, getaddrinfo finds no address
mount --bind slurm/hosts /etc/hosts
head -c 128 /dev/urandom > slurm/key && chmod 600 slurm/key
munged --force --key-file="$PWD/slurm/key" --socket="$PWD/slurm/munge" \\
    --pid-file="$PWD/slurm/munge.pid" --log-file="$PWD/slurm/munge.log" \\
    --seed-file="$PWD/slurm/munge.seed"
slurmctld -D &
for node in "$@"; do slurmd -D -N "$node" & done
until [ "$(sinfo --noheader --states=idle --format=%D)" = $# ]; do sleep 0.2; done
number=$(sbatch --parsable --output=batch.log batch.sh)
while [ -n "$(squeue --noheader)" ]; do sleep 0.5; done
scontrol show job "$number"
"""


def submit(job, batch_script):
    """Run it until SLURM is done with it. The job's output is then what scontrol says of it."""
    search = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"], "/usr/sbin"])
    programs = ("slurmctld", "slurmd", "sbatch", "munged", "ip", "unshare")
    if not all(shutil.which(program, path=search) for program in programs):
        pytest.skip("needs slurmctld, slurmd, slurm-client, munge and iproute2")
    if subprocess.run([*_NAMESPACES, "true"], capture_output=True, timeout=60).returncode:
        pytest.skip("namespaces need root")
    folder, host = job.folder / "slurm", socket.gethostname().partition(".")[0]
    folder.mkdir()
    nodes = "".join(
        f"NodeName={name} NodeHostname={host} NodeAddr=127.0.0.1 Port={port} {_SIZE}\n"
        for port, name in enumerate(NODES, 17001)
    )
    (folder / "slurm.conf").write_text(nodes + _CONFIG.format(host=host, folder=folder))
    (folder / "hosts").write_text(f"127.0.0.1 localhost {host} {' '.join(NODES)}\n")
    (job.folder / "batch.sh").write_text(batch_script)
    variables = {"SLURM_CONF": folder / "slurm.conf", "PATH": search, "SAFEDIST_HOST": None}
    return job.start_command([*_NAMESPACES, "sh", "-c", _RUN, "sh", *NODES], env=variables)
