"""From variables and arguments to a rank's place. test_launchers.py runs the real launchers."""

import os
import subprocess

import pytest

from safedist._base.errors import ConfigError
from safedist._job.start.plan import make_plan
from safedist._system.launchers import detect, slurm
from safedist._system.launchers.slurm import first_host
from safedist._system.torch import torchrun

BATCH = {
    "SLURM_JOB_ID": "81234",
    "SLURM_PROCID": "0",
    "SLURM_NTASKS": "8",
    "SLURM_JOB_NODELIST": "gpu[07-11,14]",
}
SRUN = {
    **BATCH,
    "SLURM_STEP_ID": "0",
    "SLURM_PROCID": "5",
    "SLURM_LOCALID": "1",
    "SLURM_STEP_NODELIST": "gpu[08-11,14],login-a",
}
KUBEFLOW = {"RANK": "2", "WORLD_SIZE": "4", "MASTER_ADDR": "job-master-0", "MASTER_PORT": "23456"}
TORCHRUN = {**KUBEFLOW, "LOCAL_RANK": "0", "TORCHELASTIC_RESTART_COUNT": "0"}
OPEN_MPI = {
    "OMPI_COMM_WORLD_RANK": "3",
    "OMPI_COMM_WORLD_SIZE": "4",
    "OMPI_COMM_WORLD_LOCAL_RANK": "1",
    "OMPI_COMM_WORLD_LOCAL_SIZE": "2",
}


def plan(environ, schedulers=True, init_method=None, world_size=-1, rank=-1):
    placement = detect(environ, schedulers)
    return make_plan(environ, placement, init_method, world_size, rank, False, ["env", "tcp"])


@pytest.mark.parametrize(
    ("environ", "place"),
    [
        (SRUN, (5, 8, 1, "gpu08")),
        ({**SRUN, "MASTER_ADDR": "gpu08-ib"}, (5, 8, 1, "gpu08-ib")),
        ({**SRUN, "SLURM_STEP_NUM_TASKS": "6"}, (5, 6, 1, "gpu08")),
        ({**SRUN, "WORLD_SIZE": "8", "PMI_RANK": "5", "PMI_SIZE": "8"}, (5, 8, 1, "gpu08")),
        (KUBEFLOW, (2, 4, None, "job-master-0")),
        ({**SRUN, **TORCHRUN}, (2, 4, 0, "job-master-0")),
        ({**SRUN, **OPEN_MPI, "MASTER_ADDR": "gpu09"}, (3, 4, 1, "gpu09")),
    ],
)
def test_the_innermost_launcher_gives_the_place(environ, place):
    found = plan(environ)
    assert (found.rank, found.world_size, found.local_rank, found.store_address.address) == place


@pytest.mark.parametrize(
    "environ",
    [{}, BATCH, {**SRUN, "SLURM_STEP_ID": "4294967290"}, {**SRUN, "SLURM_PTY_PORT": "40001"}],
    ids=["nothing", "sbatch", "salloc", "srun --pty"],
)
def test_a_job_of_one_waits_for_nobody(environ):
    found = plan(environ)
    assert (found.rank, found.world_size, found.store_address.kind) == (0, 1, "memory")


def test_scheduler_detection_can_be_off():
    assert plan(SRUN, schedulers=False).world_size == 1
    assert plan({**SRUN, **TORCHRUN}, schedulers=False).world_size == 4


def test_arguments_win_over_the_launcher():
    found = plan(TORCHRUN, init_method="tcp://[::1]:99", world_size=2, rank=1)
    assert (found.rank, found.world_size, str(found.store_address)) == (1, 2, "[::1]:99")
    assert found.local_rank is None  # LOCAL_RANK is the parent's


def test_the_port_follows_from_the_job_and_the_step():
    others = [{"SLURM_STEP_ID": "1"}, {"SLURM_JOB_ID": "81235"}, {}, {"SLURM_PROCID": "0"}]
    ports = [plan({**SRUN, **other}).store_address.port for other in others]
    assert len(set(ports)) == 3 and ports[2] == ports[3]
    assert all(1024 < port < 32768 for port in ports)


def test_mpi_on_several_hosts_says_how_to_pass_the_master():
    with pytest.raises(ConfigError, match="mpirun -x MASTER_ADDR"):
        plan(OPEN_MPI)


@pytest.mark.parametrize(
    ("nodes", "first"),
    [
        ("gpu[08-11,14],login-a", "gpu08"),
        ("login-a,gpu[1-2]", "login-a"),
        ("rack[2-3]-n[007,009].ib", "rack2-n007.ib"),
    ],
)
def test_node_lists(nodes, first):
    assert first_host(nodes, "SLURM_NODELIST") == first


def test_a_broken_node_list():
    with pytest.raises(ConfigError, match=r"SLURM_NODELIST='gpu\[08-'.*MASTER_ADDR"):
        first_host("gpu[08-", "SLURM_NODELIST")


def test_a_batch_script_is_not_the_step_from_which_it_was_submitted():
    inherited = {**SRUN, "SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "2"}
    assert plan({**inherited, "SLURMD_NODENAME": "gpu07"}).store_address.kind == "memory"
    assert plan({**inherited, "SLURMD_NODENAME": "gpu09"}).world_size == 2


@pytest.mark.parametrize(("step", "size"), [("batch", 1), ("0", 8)])
def test_on_the_steps_own_node_its_daemon_tells_the_two_apart(step, size):
    words = [f"slurmstepd: [81234.{step}]", "-c", "sh -c 'echo $$; read line'; true"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(words, executable="/bin/sh", text=True, **pipes) as daemon:
        task = {"SLURM_TASK_PID": daemon.stdout.readline().strip(), "SLURMD_NODENAME": "gpu08"}
        assert plan({**SRUN, "SLURM_PROCID": "0", **task}).world_size == size


def test_the_tasks_of_submitits_local_executor_are_one_job():
    place = {"JOB_ID": "4242", "NTASKS": "2", "GLOBALID": "1", "LOCALID": "1"}
    task = {**SRUN, **{f"SUBMITIT_LOCAL_{name}": value for name, value in place.items()}}
    found = plan({**task, "SUBMITIT_EXECUTOR": "local"})
    assert (found.rank, found.world_size, found.store_address.address) == (1, 2, "127.0.0.1")
    assert plan({**task, "SUBMITIT_EXECUTOR": "slurm"}).world_size == 8


@pytest.mark.parametrize(
    ("flags", "variables", "expected"),
    [
        ("", {}, {"nnodes": "3", "node_rank": 2, "master_addr": "gpu08", "master_port": 10707}),
        ("", {"MASTER_ADDR": "ib0", "MASTER_PORT": "7"}, {"master_addr": "ib0", "master_port": 7}),
        ("", {"MASTER_ADDR": "localhost"}, {"nnodes": "3", "master_addr": "gpu08"}),
        ("--master-addr=a --node_rank=1", {}, {"master_addr": "a", "node_rank": 1, "nnodes": "3"}),
        ("--rdzv_backend=c10d --nnodes=2:3", {}, {"rdzv_endpoint": "gpu08:10707", "nnodes": "2:3"}),
        ("--standalone", {}, {"nnodes": "1:1", "node_rank": 0}),
        ("--rdzv_endpoint=localhost:0", {}, {"nnodes": "1:1", "node_rank": 0}),
        ("--nnodes=1", {}, {"nnodes": "1", "node_rank": 0}),
        ("", {"PET_NNODES": "4"}, {"nnodes": "4", "node_rank": 0}),
        ("", {"SLURM_STEP_NUM_TASKS": "24"}, {"nnodes": "1:1", "node_rank": 0}),
    ],
)
def test_an_agent_takes_from_srun_what_is_not_given(monkeypatch, flags, variables, expected):
    step = {"JOB_ID": "7", "STEP_ID": "0", "PROCID": "2", "STEP_NODELIST": "gpu[08-10]"}
    step.update(STEP_NUM_TASKS="3", STEP_NUM_NODES="3")
    environ = {**{f"SLURM_{name}": value for name, value in step.items()}, **variables}
    monkeypatch.setattr(os, "environ", environ)
    line = torchrun.read_command_line(torchrun.make_parser(), [*flags.split(), "train.py"], ())
    if (place := slurm.place_of_agent(environ)) is not None:
        torchrun.take_nodes_from(place, line)
    assert {name: getattr(line.arguments, name) for name in expected} == expected
