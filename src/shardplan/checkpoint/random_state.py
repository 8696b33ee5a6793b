"""Each rank's random generators, as a checkpoint keeps them."""

import random
import zlib
from typing import Any

import numpy as np
import torch


def capture(device: torch.device) -> dict[str, Any]:
    numpy_state: Any = np.random.get_state()
    return {
        "torch": torch.get_rng_state().numpy().tobytes(),
        "cuda": torch.cuda.get_rng_state(device).numpy().tobytes()
        if device.type == "cuda"
        else b"",
        "python": random.getstate(),
        "numpy": (numpy_state[0], numpy_state[1].tolist(), *numpy_state[2:]),
    }


def restore(
    saved: list[tuple[int, dict[str, Any]]], data_ranks: list[int], rank: int, device: torch.device
) -> None:
    """`saved` has each saving rank's data rank and generators, and `data_ranks` today's ranks'.

    Where the two differ, a rank continues the stream of its data rank, or starts one from rank 0's.
    """
    before, own = [data_rank for data_rank, _ in saved], data_ranks[rank]
    source = rank if before == data_ranks else before.index(own) if own in before else 0
    state = saved[source][1]
    if own not in before and any(other["torch"] != state["torch"] for _, other in saved):
        seed = zlib.crc32(state["torch"], own)
        torch.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed)
        return
    torch.set_rng_state(_as_tensor(state["torch"]))
    if state["cuda"] and device.type == "cuda":
        torch.cuda.set_rng_state(_as_tensor(state["cuda"]), device)
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])


def _as_tensor(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)
