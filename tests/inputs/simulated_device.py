"""An accelerator made of CPU tensors, which holds code to a real one's rules.

It refuses operations on tensors of two devices and, as "mps", float64. It counts the calls for
which the host would wait. The arithmetic is the CPU's, so it says nothing about a real device's
kernels, rounding or speed.

Torch cannot name a device that it was built without, so the tensors claim "meta" to torch's core
and the simulated name to Python.
"""

import sys
from collections import Counter
from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten
META, CPU = torch.device("meta"), torch.device("cpu")
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
READ_VALUES = {
    *(aten._local_scalar_dense, aten.is_nonzero, aten.equal, aten.allclose, aten.nonzero),
    *(aten.masked_select, aten._unique2, aten.unique_dim, aten.unique_consecutive, aten.bincount),
}


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    kind = "mps"

    @staticmethod
    def __new__(cls, held):
        remote = cls._make_wrapper_subclass(
            cls, held.shape, held.stride(), held.storage_offset(), dtype=held.dtype, device=META
        )
        remote.held = held
        return remote

    def __repr__(self):
        return f"Remote({self.held})"

    def tolist(self):
        return self.cpu().tolist()

    def new_tensor(self, data, dtype=None):
        return torch.tensor(data, dtype=dtype or self.dtype).to(META)

    def quantile(self, share, **options):
        """Torch's own uses float64 on a device that it does not know to lack it."""
        share = share.cpu() if isinstance(share, torch.Tensor) else share
        return self.cpu().quantile(share, **options).to(META)

    device = property(lambda self: torch.device(self.kind))
    is_mps = property(lambda self: self.kind == "mps")
    is_cuda = property(lambda self: self.kind == "cuda")
    is_meta = False

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise RuntimeError("the simulated device is closed")


def _renamed(value):
    return META if isinstance(value, str | torch.device) and str(value) == Remote.kind else value


def _uploaded(index):
    """Torch copies a list of indices to the device, but gives a meta tensor no values."""
    return torch.tensor(index).to(META) if isinstance(index, list) and index else index


class _Naming(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        args = (
            [*map(_renamed, args)] if func in (torch.Tensor.to, torch._C._nn._parse_to) else [*args]
        )
        kwargs = {key: _renamed(value) for key, value in (kwargs or {}).items()}
        remote = bool(args) and isinstance(args[0], Remote)
        if func in (torch.tensor, torch.as_tensor) and kwargs.get("device") == META and not remote:
            return func(*args, **kwargs | {"device": CPU}).to(META)
        if func in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) and remote:
            many = isinstance(args[1], tuple)
            args[1] = tuple(map(_uploaded, args[1])) if many else _uploaded(args[1])
            if len(args) == 3 and not isinstance(args[2], torch.Tensor):
                args[2] = args[0].new_full((), args[2])
        return func(*args, **kwargs)


class _Rules(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.waits = Counter()
        self.alive = []  # torch 2.9 drops the attributes of a tensor that only autograd holds

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, op = dict(kwargs or {}), func.overloadpacket
        remote, local = [], []

        def unwrap(value):
            if isinstance(value, Remote):
                remote.append(value)
                return value.held
            if isinstance(value, torch.Tensor):
                local.append(value)
            return [*map(unwrap, value)] if isinstance(value, list | tuple) else value

        plain, named = unwrap(args), {key: unwrap(value) for key, value in kwargs.items()}
        if (target := named.get("device")) is not None:
            named["device"] = CPU
        stays = bool(remote) if target is None else target == META
        if op is aten.copy_:
            stays = isinstance(args[0], Remote)
        if not remote and not stays:
            return func(*args, **kwargs)

        if op in (aten._to_copy, aten.copy_):
            if (local and not kwargs.get("non_blocking")) if stays else remote:
                self._wait("upload" if stays else "download")
        elif op in INDEXING and isinstance(args[0], Remote):
            if any(i is not None and i.dtype == torch.bool for i in args[1]):
                self._wait("boolean index")
            elif any(x.dim() for x in local):
                self._wait("upload")
        elif remote and (any(x.dim() for x in local) or _writes_to_cpu(func, args)):
            raise RuntimeError(f"{func} got tensors on two devices, {Remote.kind} and cpu")
        elif op in READ_VALUES or func is aten.repeat_interleave.Tensor:
            self._wait(op.__name__)

        # Torch applies a lazy conjugation before this mode, and would miss one made within it.
        result = (aten.conj_physical if op is aten._conj else func)(*plain, **named)
        if not stays:
            _check_type(func, result)  # a download converts on the device
            return result
        given = {id(x.held): x for x in remote}

        def wrap(held):
            _check_type(func, held)
            self.alive.append(given[id(held)] if id(held) in given else Remote(held))
            return self.alive[-1]

        if torch.Tag.inplace_view in func.tags:
            with torch._C._DisableTorchDispatch():
                args[0].as_strided_(result.shape, result.stride(), result.storage_offset())
        one = isinstance(result, torch.Tensor)
        return wrap(result) if one else tree_map_only(torch.Tensor, wrap, result)

    def _wait(self, cause):
        frame = sys._getframe()
        while frame.f_back and not frame.f_globals.get("__name__", "").startswith("torchlr"):
            frame = frame.f_back
        self.waits[f"{cause} at {frame.f_code.co_filename}:{frame.f_lineno}"] += 1


def _check_type(func, result):
    if Remote.kind == "mps" and result.dtype in (torch.float64, torch.complex128):
        raise TypeError(f"{func} made {result.dtype} on mps, which has no float64")


def _writes_to_cpu(func, args):
    return func._schema.is_mutable and not isinstance(args[0], Remote | list)


@contextmanager
def simulated(kind):
    """Within this, `.to(kind)` works. It gives a count of waits by their cause and place."""
    Remote.kind = kind
    with _Naming(), _Rules() as rules:
        yield rules.waits
