"""Encoding tensors and torch's other types into a state tree, and decoding them."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cache, cached_property
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from keepstep.format.boxes import Box
from keepstep.format.decode import Decoder, leaf_names
from keepstep.format.dtypes import DTYPES, Bytes
from keepstep.format.encode import Encoder, Node, refuse
from keepstep.format.leaves import Path
from keepstep.format.source import Source
from keepstep.system import pages
from keepstep.torch import private
from keepstep.torch.copy import cuda, devices, to_gpu
from keepstep.torch.copy.devices import Devices
from keepstep.torch.copy.host import bytes_in, is_flat, is_freed, plain_mode
from keepstep.torch.dtensor import ShardSpec, is_sharded, local
from keepstep.torch.stacks.parts import Part
from keepstep.torch.state import encode_cache, reading

_NAMES = {getattr(torch, name): name for name in DTYPES if hasattr(torch, name)}
_CARRIERS = {"U8": torch.uint8, "U16": torch.uint16}
_CARRIED = {
    dtype: _CARRIERS[DTYPES[name].code]
    for dtype, name in _NAMES.items()
    if _CARRIERS.get(DTYPES[name].code, dtype) != dtype
}
"""Types that torch may be unable to copy, and the integers that their bits travel as."""
_COMPRESSED = {
    "sparse_csr": ("crow_indices", "col_indices"),
    "sparse_bsr": ("crow_indices", "col_indices"),
    "sparse_csc": ("ccol_indices", "row_indices"),
    "sparse_bsc": ("ccol_indices", "row_indices"),
}
_CPU = torch.device("cpu")
_QUANTIZED = (torch.qint8, torch.quint8, torch.qint32)
_CONSTANTS = (torch.dtype, torch.qscheme, torch.layout, torch.memory_format)
PICKLED_TYPES = (torch.Tensor, torch.Size, torch.device, torch.dtype, torch.qscheme, torch.layout)
"""torch's own types that its safe reader accepts."""


@cache
def short_name(constant: object) -> str:
    return str(constant).removeprefix("torch.")


def identity(tensor: torch.Tensor) -> tuple[Any, ...] | None:
    """Return a key that is equal for tied tensors: the same memory, read the same way."""
    address = tensor.data_ptr()
    if not address or not tensor.numel():
        return None
    view = tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()
    return address, tensor.device, *view


def is_dense(value: object) -> bool:
    """Return whether ``value`` is an ordinary strided tensor with memory of its own."""
    return (
        isinstance(value, torch.Tensor)
        and not is_lazy(value)
        and value.layout == torch.strided
        and not (value.is_quantized or value.is_nested or value.is_meta)
        and type(value).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    )


class TorchEncoder(Encoder):
    """Encodes torch's constants, and dense, sparse, quantized and sharded tensors."""

    parameters: Collection[int] = ()
    """The addresses of the tensors that are parameters."""
    takes_shards = False
    kept: encode_cache.Encodings | None = None
    """The cache that keeps the encodings of tables from one save to the next."""
    devices: Devices | None = None
    """The devices of the state. By default, the current device comes first."""

    def table(self, value: Mapping[Any, Any], path: Path) -> Node | None:
        if (table := encode_cache.Table.of(value)) is None:
            return None
        prefix = "".join(f"{key!s}." for key in path[self._first_key :])
        known = table.encoding(self._stem, prefix, self._in_table, self.kept, self._device_node)
        if known is None:
            return None
        is_parameter = list(map(self.parameters.__contains__, table.addresses))
        is_added = self._leaves.add_batch(known.batch, table.tensors, is_parameter)
        return known.tree if is_added else None

    def foreign(self, value: Any, path: Path) -> Node | None:
        if isinstance(value, torch.Tensor):
            return self._tensor(value, path)
        if isinstance(value, Part):
            return self._part(value, path)
        if isinstance(value, torch.Size):
            return {"$": "torch.Size", "value": list(value)}
        if isinstance(value, torch.device):
            node = {"$": "torch.device", "value": str(value)}
            is_used = self.devices is not None and value in self.devices.used()
            return node | self._device_node(value) if is_used else node
        if isinstance(value, _CONSTANTS):
            return {"$": "torch.constant", "value": short_name(value)}
        if hasattr(value, "state_dict") and not isinstance(value, type):
            advice = "Give it a name of its own in the state, or store its state_dict()"
            raise refuse(path, f"a {type(value).__name__} inside another value", advice)
        return None

    def _tensor(self, tensor: torch.Tensor, path: Path) -> Node:
        if is_dense(tensor):
            node = self._dense(tensor, path, identity(tensor))
        else:
            node = self._shard(tensor, path) if is_sharded(tensor) else self._other(tensor, path)
        return node | self._flags(tensor)

    def _flags(self, tensor: torch.Tensor) -> dict[str, Any]:
        flags = self._device_node(devices.device_of(tensor))
        if tensor.requires_grad and tensor.is_leaf:
            flags["requires_grad"] = True
        if isinstance(tensor, torch.nn.Parameter):
            flags["parameter"] = True
        return flags

    def _device_node(self, device: torch.device) -> dict[str, Any]:
        if device.type == "cpu":
            return {}
        node = {"device": device.type}
        number = self._number_of(device)
        return {**node, "device_number": number} if number else node

    @cached_property
    def _number_of(self) -> Callable[[torch.device], int]:
        return cache((self.devices or Devices()).number_of)

    def _in_table(self, tensor: torch.Tensor) -> encode_cache.Description | None:
        if not (is_dense(tensor) and tensor.numel()) or tensor.dtype in _CARRIED:
            return None
        if (dtype := _NAMES.get(tensor.dtype)) is None:
            return None
        is_on_host = is_flat(tensor) and not cuda.holds(tensor)
        return dtype, tuple(tensor.shape), _order(tensor) | self._flags(tensor), is_on_host

    def _shard(self, tensor: Any, path: Path) -> dict[str, Any]:
        held, spec = local(tensor), ShardSpec.of(tensor)
        if not self.takes_shards:
            raise refuse(path, "a DTensor", "Put it in a Run's state, or store its full_tensor()")
        if not is_dense(held):
            return self._other(held, path)
        if reason := spec.why_unsupported(held):
            raise refuse(path, f"a DTensor {reason}", "Store its full_tensor() instead")
        # Ranks must agree on what is tied, and an empty shard has no address.
        tied = held.data_ptr(), held.untyped_storage(), held.storage_offset(), held.dtype, spec
        node = self._dense(held, path, tied)
        node.pop("order", None)  # Where a shard has one row, it would differ by rank.
        if (leaf := self._leaves.by_name.get(node["leaf"])) is not None and all(spec.shape):
            leaf.placement = spec.placement()
        return {**node, "placements": spec.codes}

    def _part(self, part: Part, path: Path) -> dict[str, Any]:
        held, tied = part.held, part.parameter and ("part", part.parameter)
        name = self._dense(held, path, tied)["leaf"]
        if (leaf := self._leaves.by_name.get(name)) is not None and all(part.shape):
            leaf.placement, leaf.is_parameter = part.placement, part.is_trained
        return {"$": "tensor", "leaf": name, **self._device_node(devices.device_of(held))}

    def _dense(self, tensor: torch.Tensor, path: Path, tied: Any) -> dict[str, Any]:
        dtype = tensor.dtype
        if dtype not in _NAMES:
            raise refuse(path, f"a tensor of the unknown type {dtype}", "Upgrade keepstep")
        if is_freed(tensor):
            if not private.is_known_zero(tensor):
                advice = "Give it back its memory first"
                raise refuse(path, "a tensor whose storage was freed", advice)
            tensor = tensor.detach().clone()
        source = tensor.view(_CARRIED[dtype]) if dtype in _CARRIED else tensor
        is_parameter = tied is not None and tied[0] in self.parameters
        name = self.leaf(path, _NAMES[dtype], tuple(tensor.shape), source, tied, is_parameter)
        return {"$": "tensor", "leaf": name, **_order(source)}

    def _other(self, tensor: torch.Tensor, path: Path) -> dict[str, Any]:
        if is_lazy(tensor):
            return {"$": "lazy"}
        if tensor.is_meta:
            raise refuse(path, "a tensor on the meta device, with no data", "Materialise it first")
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise refuse(path, f"a {type(tensor).__name__}", "Convert it to a plain tensor")
        tensor, layout = tensor.detach(), short_name(tensor.layout)
        parts: dict[str, Any]
        if tensor.is_nested:
            raise refuse(path, "a nested tensor", "Store its unbind() instead")
        if tensor.dtype in _QUANTIZED:
            parts = {"values": tensor.int_repr(), **_quantization(tensor)}
            return {"$": "quantized", "value": self.encode(parts, path)}
        if layout == "sparse_coo":
            parts = dict(zip(("indices", "values"), private.sparse_parts(tensor), strict=True))
            parts["coalesced"] = tensor.is_coalesced()
        elif layout in _COMPRESSED:
            parts = {name: getattr(tensor, name)() for name in (*_COMPRESSED[layout], "values")}
        else:
            what = f"a tensor of type {tensor.dtype} and layout {layout}"
            raise refuse(path, what, "Convert it to a dense tensor")
        form = {"layout": layout, "shape": list(tensor.shape), "dtype": short_name(tensor.dtype)}
        return {"$": "sparse", **form, "value": self.encode(parts, path)}


def _order(tensor: torch.Tensor) -> dict[str, Any]:
    """Record a tensor's order of axes in memory.

    Kernels choose their order of summation by layout, and fused optimizers rely on it.
    """
    if tensor.is_contiguous():
        return {}
    order = sorted(range(tensor.dim()), key=lambda axis: -tensor.stride()[axis])
    return {"order": order} if tensor.permute(order).is_contiguous() else {}


class TorchDecoder(Decoder):
    """Reads the leaves of some trees all at once, and then builds values from them."""

    def __init__(
        self,
        stored: Source,
        trees: Iterable[Node],
        in_place: Mapping[str, torch.Tensor] | None = None,
        *,
        to_device: Devices | None = None,
        specs: Mapping[str, ShardSpec] | None = None,
        verify_first: bool = False,
    ) -> None:
        """Read the leaves.

        Those named in ``in_place`` are read into its tensors, and decode to them.

        With ``to_device``, tensors that were on a device go to this launch's, if it has one. Of the
        leaves in ``specs`` only this rank's box is read, and they decode to DTensors. With
        ``verify_first``, nothing is read in place until all the bytes are known to be good.
        """
        super().__init__(self._bytes, stored.where)
        self._manifest = manifest = stored.manifest
        self.to_device = to_device
        self._in_place = in_place or {}
        self._specs = specs = specs or {}
        self._memory = dict(self._in_place)
        self._built: dict[tuple[str, str], torch.Tensor] = {}
        wanted = {manifest.stored_name(name) for tree in trees for name in leaf_names(tree)}
        boxes = {
            name: specs[name].box if name in specs else Box.whole(manifest.tensors[name].shape)
            for name in wanted
        }
        with plain_mode():
            for name in wanted - self._memory.keys():
                self._memory[name] = _allocate(manifest.tensors[name].dtype, boxes[name].shape)

        def read(names: Iterable[str]) -> None:
            fill = reading.fill if specs else to_gpu.fill
            fill(stored, [(name, boxes[name], self._memory[name]) for name in names])

        if verify_first:  # What goes to new memory is verified as it is read, and harms nothing.
            read(wanted - self._in_place.keys())
            stored.verify(wanted := wanted & self._in_place.keys())
        read(wanted)

    def value(self, node: Node) -> Any:
        if type(node) is dict and node.get("$") == "tensor":
            return self._dense(node)
        return super().value(node)

    def foreign(self, tag: str, node: Node) -> Any:
        if tag == "sparse":
            return self._finish(_sparse(node, self.value(node["value"])), node)
        if tag == "quantized":
            return self._finish(private.quantized(**self.value(node["value"])), node)
        if tag == "lazy":
            kind = "Parameter" if node.get("parameter") else "Buffer"
            return getattr(torch.nn.parameter, f"Uninitialized{kind}")()
        if tag == "torch.Size":
            return torch.Size(node["value"])
        if tag == "torch.device":
            return self._device_for(node) or torch.device(node["value"])
        if tag == "torch.constant" and isinstance(vars(torch)[node["value"]], _CONSTANTS):
            return vars(torch)[node["value"]]
        return super().foreign(tag, node)

    def _bytes(self, name: str) -> Bytes:
        return bytes_in(self._memory[self._manifest.stored_name(name)])

    def _dense(self, node: Node) -> torch.Tensor:
        name = self._manifest.stored_name(node["leaf"])
        if name in self._specs:
            return self._specs[name].assemble(self._memory[name])
        if name in self._in_place:
            return self._in_place[name]
        key = name, repr({**node, "leaf": None}) if len(node) > 2 else ""
        if key not in self._built:
            tensor = self._memory[name]
            if "order" in node:
                order = node["order"]
                carrier = tensor.view(_CARRIED.get(tensor.dtype, tensor.dtype))
                back = sorted(range(len(order)), key=order.__getitem__)
                tensor = carrier.permute(order).contiguous().permute(back).view(tensor.dtype)
                self._memory[name] = tensor  # So that what is tied to it stays tied.
            self._built[key] = self._finish(tensor, node)
        return self._built[key]

    def _finish(self, tensor: torch.Tensor, node: Node) -> torch.Tensor:
        if (device := self._device_for(node)) is not None:
            tensor = devices.moved(tensor, device)
        if node.get("parameter"):
            return torch.nn.Parameter(tensor, requires_grad=bool(node.get("requires_grad")))
        return tensor.detach().requires_grad_() if node.get("requires_grad") else tensor

    def _device_for(self, node: Node) -> torch.device | None:
        """Return the device for a node. If its own device is gone, that is the first one."""
        if self.to_device is None or "device" not in node:
            return None
        find, kind = self.to_device.find, node["device"].partition(":")[0]
        return find(node["device"], node.get("device_number", 0)) or find(kind)


def read_value(
    stored: Source,
    tree: Node,
    *,
    to_device: Devices | None = None,
    specs: Mapping[str, ShardSpec] | None = None,
) -> Any:
    """Read ``tree`` from a checkpoint into a new value. See ``TorchDecoder`` for the options."""
    with plain_mode():
        return TorchDecoder(stored, [tree], to_device=to_device, specs=specs).decode(tree)


def _allocate(dtype: str, shape: tuple[int, ...]) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=getattr(torch, dtype), device=_CPU)
    if tensor.nbytes >= pages.HUGE:
        pages.prefer_huge(tensor.data_ptr(), tensor.nbytes)
    return tensor


def _quantization(tensor: torch.Tensor) -> dict[str, Any]:
    if tensor.qscheme() in (torch.per_tensor_affine, torch.per_tensor_symmetric):
        return {"scale": tensor.q_scale(), "zero_point": tensor.q_zero_point(), "axis": None}
    return {
        "scale": tensor.q_per_channel_scales(),
        "zero_point": tensor.q_per_channel_zero_points(),
        "axis": tensor.q_per_channel_axis(),
    }


def _sparse(node: Node, parts: dict[str, Any]) -> torch.Tensor:
    """Build a sparse tensor. Check its indices, as one out of range lets kernels write anywhere."""
    layout, shape, values = node["layout"], node["shape"], parts["values"]
    if layout == "sparse_coo":
        return torch.sparse_coo_tensor(
            parts["indices"], values, shape, is_coalesced=parts["coalesced"], check_invariants=True
        )
    compressed, plain = (parts[name] for name in _COMPRESSED[layout])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse .* support is in beta")
        return torch.sparse_compressed_tensor(
            compressed, plain, values, shape, layout=getattr(torch, layout), check_invariants=True
        )
