"""Brings weights from the hub to every node: once a node, and at one revision for all."""

import os
import threading
from concurrent.futures import Future, wait
from pathlib import Path

import torch.distributed as dist

from shardplan.hf import hub
from shardplan.runtime.distributed.agreement import gathered, together
from shardplan.runtime.distributed.ranks import Ranks

_CHECK_IN_S = 10


def local_weights(weights: str, ranks: Ranks) -> Path:
    """The file or folder that `weights` names on this node. Every rank calls this."""
    on_hub = hub.is_hub_id(weights)
    location = Path(weights).expanduser()
    if not any(gathered(ranks, on_hub)):
        return location
    revision = ""
    with together(ranks):
        if dist.get_rank() == 0 and on_hub:
            revision = hub.latest_revision(weights)
    # Where rank 0 has a folder, the others have no commit to agree on, and it is their cache's.
    revision = gathered(ranks, revision)[0] or "main"
    fetches = on_hub and os.environ.get("LOCAL_RANK", "0") == "0"
    download = _start_download(weights, revision) if fetches else None
    # A download may take longer than a collective is allowed to wait.
    while not all(gathered(ranks, download is None or download.done())):
        if download:
            wait([download], _CHECK_IN_S)
    with together(ranks):
        if download:
            location = download.result()
    with together(ranks):
        if on_hub and not fetches:
            location = hub.downloaded(weights, revision)
    return location


def _start_download(repository: str, revision: str) -> Future[Path]:
    folder: Future[Path] = Future()

    def run() -> None:
        try:
            folder.set_result(hub.download(repository, revision))
        except Exception as error:
            folder.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return folder
