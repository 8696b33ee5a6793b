"""The job behind `shardplan calibrate`."""

import torch
import torch.distributed as dist

from shardplan.jobs.calibration.measure import calibrate
from shardplan.runtime.distributed.ranks import own_gpu, start_process_group


def run(on_cpu: bool) -> str | None:
    on_gpu = torch.cuda.is_available() and not on_cpu
    device = own_gpu() if on_gpu else torch.device("cpu")
    start_process_group(device)
    text = calibrate()
    dist.barrier()
    dist.destroy_process_group()
    return text
