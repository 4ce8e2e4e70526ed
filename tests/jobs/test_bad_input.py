"""A bad argument or variable raises ConfigError at once, with the value and what is accepted."""

import inspect
import os

import pytest
import torch
import torch.distributed as dist

import safedist
from harness.processes import base_environment

MASTER = {"MASTER_ADDR": "127.0.0.1", "RANK": "0", "WORLD_SIZE": "2"}


@pytest.fixture(autouse=True)
def no_launcher(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", {**base_environment(), "SAFEDIST_DIR": str(tmp_path)})


@pytest.mark.parametrize(
    ("arguments", "variables", "says"),
    [
        ({"backend": "glue"}, {}, ["'glue'", "gloo"]),
        ({"timeout": "soon"}, {}, ["timeout='soon'", "10m"]),
        ({"init_method": "localhost:1"}, {}, ["'localhost:1'", "tcp://"]),
        ({"init_method": "tcp://localhost", "rank": 0, "world_size": 2}, {}, ["HOST:PORT"]),
        ({"init_method": "file:///", "rank": 0, "world_size": 2}, {}, ["naming a file"]),
        ({"init_method": "tcp://localhost:1"}, {}, ["rank= and world_size="]),
        ({"rank": "0"}, {}, ["rank='0'", "whole number"]),
        ({"rank": 2, "world_size": 2}, {}, ["rank=2", "world_size=2"]),
        ({"store": "here"}, {}, ["'here'", "Store"]),
        ({"device_id": "cuda:0"}, {}, ["'cuda:0'", "torch.device"]),
        ({"timout": 5}, {}, ["timout=5", "timeout"]),
        ({}, {"SAFEDIST_ABORT": "always"}, ["'always'", "proof, timeout, never"]),
        ({}, {"SAFEDIST_LOG": "xml"}, ["'xml'", "console, json"]),
        ({}, {"SAFEDIST_DISABLE": "maybe"}, ["'maybe'", "true"]),
        ({}, {"SAFEDIST_TIMEOUT": "10:00"}, ["'10:00'", "1:30:00"]),
        ({}, {"RANK": "zero"}, ["RANK='zero'", "whole number"]),
        ({}, {"RANK": "1"}, ["RANK=1", "WORLD_SIZE"]),
        ({}, {"WORLD_SIZE": "4"}, ["WORLD_SIZE=4", "torchrun"]),
        ({}, MASTER, ["MASTER_PORT is not set"]),
        ({}, {**MASTER, "MASTER_PORT": "70000"}, ["70000", "65535"]),
    ],
)
def test_init(arguments, variables, says):
    os.environ.update(variables)
    with pytest.raises(safedist.ConfigError) as caught:
        safedist.init(**arguments)
    assert [text for text in says if text not in str(caught.value)] == []
    assert not dist.is_initialized()


@pytest.mark.skipif(torch.cuda.device_count() > 0, reason="needs a machine without a GPU")
def test_nccl_without_a_gpu():
    with pytest.raises(safedist.ConfigError, match="Use 'gloo'"):
        safedist.init("nccl")


def test_wrap_ddp_and_on_abort():
    with pytest.raises(safedist.ConfigError, match=r"verify=True.*error, warn, off"):
        safedist.wrap_ddp(torch.nn.Linear(1, 1), verify=True)
    with pytest.raises(safedist.ConfigError, match="not a dict"):
        safedist.wrap_ddp({})
    with pytest.raises(safedist.ConfigError, match=r"on_abort\(None\)"):
        safedist.on_abort(None)


@pytest.mark.parametrize(
    ("ours", "torchs"), [(safedist.init, dist.init_process_group), (safedist.barrier, dist.barrier)]
)
def test_torchs_arguments_come_in_torchs_order(ours, torchs):
    names = list(inspect.signature(torchs).parameters)
    assert list(inspect.signature(ours).parameters)[: len(names)] == names
