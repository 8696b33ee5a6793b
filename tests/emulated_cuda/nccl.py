"""`ProcessGroupNCCL`, over gloo.

As in NCCL, a communicator has a stream of its own and runs its operations one after another. A send
lasts until its receive is reached, and tags are ignored, so ranks that disagree on the order hang
or mismatch here as they would there. Only `batch_isend_irecv` runs operations side by side.
"""

import ctypes
import zlib
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from emulated_cuda import streams
from emulated_cuda.native import library


class Work(dist.Work):
    def __init__(self, job, done, tensors):
        super().__init__()
        self.job, self._done, self._tensors = job, done, tensors

    def wait(self, timeout=None):
        """Only the current stream waits, as far as the order of kernels and the syncs can tell."""
        self.job.result()
        self._done.wait()
        self._tensors = None
        return True


class Communicator(dist.ProcessGroup):
    supports_splitting = True
    _device_types = (torch.device("cuda"),)

    class Options:
        _timeout = timedelta(minutes=10)

    def __init__(self, store, rank, size, options):
        super().__init__(rank, size)
        self.options, self._store = options, store
        self._gloo = dist.ProcessGroupGloo(store, rank, size, options._timeout)
        self._stream = streams.Stream()
        self._thread = ThreadPoolExecutor(1)
        self._under_way = []

    def broadcast(self, tensors, options):
        (data,) = _on_host(tensors)
        root = options.rootRank
        written = [] if root == self.rank() else tensors
        return self._collective(
            "broadcast", tensors, written, lambda: self._gloo.broadcast(data, root).wait()
        )

    def allreduce(self, tensors, options):
        views, op = _on_host(tensors), options.reduceOp

        def run():
            for view in views:
                self._reduce(view, op)

        return self._collective("all_reduce", tensors, tensors, run)

    allreduce_coalesced = allreduce

    def allgather(self, outputs, inputs, options=None):
        targets, sources = _on_host(outputs[0]), _on_host(inputs)
        return self._collective(
            "all_gather",
            inputs,
            outputs[0],
            lambda: self._gloo.allgather([targets], sources).wait(),
        )

    def all_gather_single(self, output, source, options=None):
        return self.allgather([list(output.view(self.size(), -1))], [source.view(-1)])

    def all_gather_single_coalesced(self, outputs, sources, options=None):
        return _last(map(self.all_gather_single, outputs, sources))

    def reduce_scatter_single(self, output, source, options):
        (target, whole), op = _on_host([output, source]), options.reduceOp

        def run():
            target.copy_(self._reduce(whole.clone(), op).view(self.size(), -1)[self.rank()])

        return self._collective("reduce_scatter", [source], [output], run)

    def reduce_scatter_single_coalesced(self, outputs, sources, options):
        pairs = zip(outputs, sources, strict=True)
        return _last(self.reduce_scatter_single(*pair, options) for pair in pairs)

    def scatter(self, outputs, inputs, options):
        root = options.rootRank
        sends = [(dist.isend, part, rank) for row in inputs for rank, part in enumerate(row)]
        return self.exchange([*sends, (dist.irecv, outputs[0], root)])

    def gather(self, outputs, inputs, options):
        receives = [(dist.irecv, part, rank) for row in outputs for rank, part in enumerate(row)]
        return self.exchange([*receives, (dist.isend, inputs[0], options.rootRank)])

    def all_to_all_single(self, output, source, output_rows, source_rows, options=None):
        operations = []
        for op, whole, rows in (dist.isend, source, source_rows), (dist.irecv, output, output_rows):
            parts = whole.split(rows) if rows else whole.view(self.size(), -1)
            operations += [(op, part, rank) for rank, part in enumerate(parts)]
        return self.exchange(operations)

    def send(self, tensors, peer, tag):
        return self.exchange([(dist.isend, tensors[0], peer)])

    def recv(self, tensors, peer, tag):
        return self.exchange([(dist.irecv, tensors[0], peer)])

    def barrier(self, opts=None):
        work = self._collective("barrier", [], [], lambda: self._gloo.barrier().wait())
        work.wait()
        streams.current_stream().synchronize()
        return work

    def exchange(self, operations):
        """Sends and receives, as (`isend` or `irecv`, tensor, peer), that progress together."""
        sent = [tensor for op, tensor, _ in operations if op is dist.isend]
        received = [tensor for op, tensor, _ in operations if op is dist.irecv]
        views = _on_host([tensor for _, tensor, _ in operations])
        messages = [(op, view, peer) for (op, _, peer), view in zip(operations, views, strict=True)]
        return self._enqueue("send or receive", sent, received, lambda: self._post(messages))

    def _post(self, messages):
        own = {op: view for op, view, peer in messages if peer == self.rank()}
        if own:
            own[dist.irecv].copy_(own[dist.isend])
        remote = [message for message in messages if message[2] != self.rank()]
        sizes = [torch.tensor([view.nbytes]) for _, view, _ in remote]
        self._transfer([(op, n, peer) for (op, _, peer), n in zip(remote, sizes, strict=True)])
        for (_, view, peer), size in zip(remote, sizes, strict=True):
            if size != view.nbytes:
                raise RuntimeError(f"Rank {peer} sent {int(size)} bytes, and not {view.nbytes}.")
        self._transfer([message for message in remote if message[1].numel()])

    def _transfer(self, messages):
        post = {dist.isend: self._gloo.send, dist.irecv: self._gloo.recv}
        for work in [post[op]([view], peer, 0) for op, view, peer in messages]:
            work.wait()

    def _reduce(self, data, op):
        is_mean = op == dist.ReduceOp.AVG
        self._gloo.allreduce(data, dist.ReduceOp.SUM if is_mean else op).wait()
        return data.div_(self.size()) if is_mean else data

    def _collective(self, name, read, written, run):
        call = f"{name} of {[tensor.nbytes for tensor in read]} bytes"

        def checked():
            digest = zlib.crc32(call.encode())
            extremes = self._reduce(torch.tensor([digest, -digest]), dist.ReduceOp.MAX)
            if extremes.sum():
                raise RuntimeError(f"This rank is at {call}, and another is at something else.")
            run()

        return self._enqueue(name, read, written, checked)

    def _enqueue(self, name, read, written, run):
        self._stream.wait_stream(streams.current_stream())
        for tensors, is_write in (read, False), (written, True):
            for tensor in tensors:
                library().note_access(
                    tensor._cdata, self._stream.stream_id, is_write, name.encode()
                )
                # torch keeps a collective's tensors from being reused until it has ended.
                streams.record_stream(tensor, self._stream)
        work = Work(self._thread.submit(run), self._stream.record_event(), [*read, *written])
        self._under_way = [each for each in self._under_way if not each.job.done()] + [work]
        return work

    # The rest is what `torch.distributed` asks of a group and of its backend.

    _allgather_base, allgather_into_tensor_coalesced = (
        all_gather_single,
        all_gather_single_coalesced,
    )
    _reduce_scatter_base, alltoall_base = reduce_scatter_single, all_to_all_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    def split_group(self, ranks, timeout, opts, group_name, **_):
        if self.rank() not in ranks:
            return None
        opts._timeout = timeout
        store = dist.PrefixStore(f"{group_name}/", self._store)
        group = Communicator(store, ranks.index(self.rank()), len(ranks), opts)
        group._set_group_name(group_name)
        return group

    def getBackendName(self):
        return "nccl"

    def get_group_store(self):
        return self._store

    def _get_backend(self, device):
        return self

    def _set_default_timeout(self, timeout):
        self._gloo._set_default_timeout(timeout)

    def _set_group_name(self, name):
        self._name = name

    def getGroupName(self):
        return self._name

    group_name = property(getGroupName)

    def _nothing(self, *_):
        pass

    _set_group_desc = _set_sequence_number_for_group = _wait_for_pending_works = _nothing
    eager_connect_single_device = perform_nocolor_split = _nothing


def _last(works):
    """A communicator keeps its order, so waiting for the last is waiting for all."""
    return list(works)[-1]


def _on_host(tensors):
    """Flat CPU tensors on the same bytes, for gloo and for the communicator's thread."""
    views = []
    for tensor in tensors:
        if not tensor.is_cuda:
            raise RuntimeError("No backend type associated with device type cpu")
        if not tensor.is_contiguous():
            raise ValueError("Tensors must be contiguous")
        if tensor.numel():
            data = (ctypes.c_byte * tensor.nbytes).from_address(tensor.data_ptr())
            views.append(torch.frombuffer(data, dtype=tensor.dtype))
        else:
            views.append(torch.empty(0, dtype=tensor.dtype, device="cpu"))
    return views


def install():
    unbatched = dist.batch_isend_irecv

    def batch_isend_irecv(operations):
        group = operations[0].group or dist.group.WORLD
        if not isinstance(group, Communicator):
            return unbatched(operations)
        c10d._check_p2p_op_list(operations)
        return [group.exchange([(each.op, each.tensor, each.group_peer) for each in operations])]

    for module in dist, c10d:
        module.ProcessGroupNCCL = Communicator
        module.batch_isend_irecv = batch_isend_irecv
    c10d._NCCL_AVAILABLE = True
    c10d.default_pg_nccl_timeout = Communicator.Options._timeout
    torch.cuda.nccl.version = lambda: (2, 28, 9)
