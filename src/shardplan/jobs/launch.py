"""Starts this node's ranks under torchrun, and reduces their ending to one result or error."""

import logging
import os
import signal
import socket
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch.distributed as dist
from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.elastic.rendezvous import RendezvousError

from shardplan.jobs.machine import allocator_settings
from shardplan.jobs.outcome import FOLDER_VARIABLE, Failure, JobFailedError, Outcomes
from shardplan.jobs.peers import Peers
from shardplan.jobs.signals import RELAYED, Relay, grace_seconds
from shardplan.jobs.topology import Topology

_RANK = "--no-python", sys.executable, "-u", "-P", "-m", "shardplan.jobs.rank"
_STOP_AT_ONCE = signal.SIGINT, signal.SIGHUP, signal.SIGQUIT


def launch(
    topology: Topology, job: str, arguments: Mapping[str, Any], variables: Mapping[str, str] = {}
) -> Any:
    """Run a job of `shardplan.jobs.rank` on each rank. Returns rank 0's result, on its node."""
    grace = grace_seconds({**os.environ, **variables})
    with tempfile.TemporaryDirectory(prefix="shardplan-") as folder:
        outcomes = Outcomes(folder)
        outcomes.write("job", {"job": job, "arguments": arguments, "launcher": os.getpid()})
        environment = {**_defaults(topology), **os.environ, **variables, FOLDER_VARIABLE: folder}
        command = [*topology.torchrun_arguments(), f"--log-dir={folder}/torchrun"]
        command.append(f"--signals-to-handle={','.join(each.name for each in _STOP_AT_ONCE)}")
        with mock.patch.dict(os.environ, environment), _as_agent():
            failure = _run([*command, *_RANK], topology, outcomes, grace)
        if failure:
            raise JobFailedError(failure.message, failure.status)
        return outcomes.read("result")


def _run(
    command: list[str], topology: Topology, outcomes: Outcomes, grace: float
) -> Failure | None:
    peers = Peers(outcomes) if topology.nodes > 1 else None
    relay = Relay(outcomes, topology.ranks_per_node, grace)

    def on_signal(number: int, _: object) -> None:
        # `Peers` sends SIGTERM too. If another node has failed, there is nothing left to save.
        has_failed = peers and peers.failure and peers.failure.status != 128 + signal.SIGTERM
        if (has_failed and not relay.is_stopping) or not relay.pass_on(number):
            raise SignalException("", signal.Signals(number))

    for number in RELAYED:
        signal.signal(number, on_signal)
    failure, agent_frames = None, None
    try:
        torchrun.run(torchrun.parse_args(command))
    except (ChildFailedError, SignalException, RendezvousError, dist.DistError) as error:
        # These frames keep the agent's store open while the other nodes are told.
        failure, agent_frames = _failure(error, topology, outcomes), error.__traceback__
    if failure and relay.remark:
        failure = Failure(f"{failure.message} {relay.remark}", failure.status)
    for number in RELAYED:
        signal.signal(number, signal.SIG_IGN)
    if peers:
        peers.announce(failure)
        if not relay.is_stopping:
            failure = peers.failure or failure
    del agent_frames
    return failure


def _failure(error: Exception, topology: Topology, outcomes: Outcomes) -> Failure:
    if isinstance(error, ChildFailedError):
        return outcomes.root_cause({rank: end.exitcode for rank, end in error.failures.items()})
    if isinstance(error, SignalException):
        return Failure(f"Stopped by {error.sigval.name}.", 128 + error.sigval)
    reason = str(error.__cause__ or error).partition("\n")[0] or type(error).__name__
    return Failure(
        f"The nodes could not meet at {topology.endpoint}: {reason}\nCheck that the port is free "
        "and reachable, and that every node was started with the same address.",
        2,
    )


def _defaults(topology: Topology) -> dict[str, str]:
    defaults = {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "10", **allocator_settings()}
    if topology.ranks_per_node > 1:
        defaults["OMP_NUM_THREADS"] = "1"
    if topology.is_on_loopback and "lo" in dict(socket.if_nameindex()).values():
        # Gloo would otherwise resolve the host's name, which fails in many containers.
        defaults["GLOO_SOCKET_IFNAME"] = "lo"
    return defaults


@contextmanager
def _as_agent() -> Iterator[None]:
    """torchrun logs each failure at length, and leaves its signal handlers behind."""
    handlers = {number: signal.getsignal(number) for number in (*_STOP_AT_ONCE, *RELAYED)}
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
        for number, handler in handlers.items():
            signal.signal(number, handler)
