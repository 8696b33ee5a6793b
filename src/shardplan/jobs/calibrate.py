"""The job behind `shardplan calibrate`."""

import os

import torch
import torch.distributed as dist

from shardplan.errors import InputError
from shardplan.runtime.calibrate import calibrate
from shardplan.runtime.ranks import start_process_group


def run(on_cpu: bool) -> str | None:
    device = torch.device("cpu")
    if torch.cuda.is_available() and not on_cpu:
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        if device.index >= (count := torch.cuda.device_count()):
            raise InputError(f"This node has {count} GPUs. Pass --nproc-per-node {count}.")
        torch.cuda.set_device(device)
    start_process_group(device)
    text = calibrate()
    dist.barrier()
    dist.destroy_process_group()
    return text
