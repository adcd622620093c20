"""The names of DeepSpeed that are private, or that its manual does not describe."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from itertools import accumulate, chain
from typing import Any

import torch
from torch import distributed

from keepstep.torch.stacks.imported import classes
from keepstep.torch.stacks.parts import Member, Part, Span

STAGES_1_AND_2, STAGE_3, BF16 = (
    "DeepSpeedZeroOptimizer",
    "DeepSpeedZeroOptimizer_Stage3",
    "BF16_Optimizer",
)
"""The optimizers that partition. The last is stage 1's for bfloat16 with sums in float32."""
WITHOUT_OPTIMIZER = "DeepSpeedZeRoOffload"
COUNTERS = {
    "global_steps": "global_steps",
    "global_samples": "global_samples",
    "micro_steps": "micro_steps",
    "skipped_steps": "skipped_steps",
    "boundary": "_is_gradient_accumulation_boundary",
    "step_applied": "_step_applied",
    "gradient_norm": "_global_grad_norm",
    "backward_passes": "_unmanaged_backward_count",
}
"""An engine's attributes, by the keys that they are stored under."""
OF_LOSS_SCALER = {
    "scale": "cur_scale",
    "updates": "cur_iter",
    "last_overflow": "last_overflow_iter",
    "hysteresis": "cur_hysteresis",
}
OF_MODULES = {
    *("ds_grads_remaining", "ds_inflight_param_registry", "applied_pre_backward_ref_cnt"),
    *("pre_bwd_fn", "post_bwd_fn", "_external_params", "ds_recompute_parameters"),
}
"""What stage 3 keeps in each module, to know when to gather its parameters."""
_OFFLOADED = {
    "summed": "_offload_accumulated_param_ids",
    "unpublished": "_offload_unpublished_param_ids",
}


def is_imported() -> bool:
    return "deepspeed" in sys.modules


def engine_classes() -> tuple[type[Any], ...]:
    return classes("DeepSpeedEngine", "deepspeed.runtime.engine")


def is_working(engine: Any) -> bool:
    """Return False for an engine whose construction has failed early."""
    return "module" in vars(engine) and "basic_optimizer" in vars(engine)


def is_optimizer(value: object) -> bool:
    """Return whether ``value`` is one of DeepSpeed's wrappers around an optimizer."""
    return isinstance(value, classes("DeepSpeedOptimizer", "deepspeed.runtime.base_optimizer"))


def is_managed(parameter: torch.Tensor) -> bool:
    """Return whether an engine has flattened or partitioned a parameter."""
    return not vars(parameter).keys().isdisjoint(("ds_id", "_hp_mapping"))


def is_partitioned(value: object) -> bool:
    return getattr(value, "ds_tensor", None) is not None


def autocast_scaler(engine: Any) -> Any:
    of_zero = getattr(engine.optimizer, "torch_autocast_gradscaler", None)
    return of_zero or engine.torch_autocast_z0_gradscaler


def unsupported_features(engine: Any) -> dict[str, object]:
    """Return what keepstep cannot resume, each with a true value if the engine uses it."""
    offloads = filter(None, (engine.zero_offload_optimizer(), engine.zero_offload_param()))
    sharing = distributed.get_world_size(engine.seq_data_parallel_group)
    return {
        "a mixture of experts": engine.has_moe_layers,
        "tensor parallelism": engine.autotp_size() > 1 or sharing < distributed.get_world_size(),
        "offload to NVMe": any(each.device == "nvme" for each in offloads),
        "partial offload": getattr(engine.optimizer, "partial_offload", 1) not in (0, 1),
        "ZenFlow": engine.zenflow,
        "Muon": "Muon" in type(engine.basic_optimizer).__name__,
        "hierarchical partitions": engine.zero_hpz_partition_size() > 1,
        "quantized weights": engine.zero_quantized_nontrainable_weights(),
        "curriculum learning": engine.curriculum_learning_enabled(),
        "random token dropping": engine.random_ltd_enabled(),
    }


def part_of(parameter: Any) -> Part:
    """Return this rank's part of one of stage 3's parameters."""
    return _span(parameter).part_of(parameter.ds_tensor, id(parameter), parameter.requires_grad)


def _span(parameter: Any) -> Span:
    rank = distributed.get_rank(parameter.ds_process_group)
    return Span.within(parameter.ds_shape, 0, parameter.ds_tensor.ds_numel, rank)


def release(engine: Any) -> None:
    """Drop the parameters that stage 3 has gathered or is gathering, as each of its steps does."""
    if engine.zero_optimization_partition_weights():
        getattr(engine.optimizer, "parameter_offload", engine.optimizer).partition_all_parameters()


def groups_of(zero: Any) -> list[list[Member]]:
    """Return the parameters that one of the partitioning optimizers trains, group by group."""
    if type(zero).__name__ != STAGE_3:
        return [list(_flattened(zero, number)) for number in range(len(zero.param_groups))]
    groups: list[list[Member]] = [[] for _ in zero.param_groups]
    for number, parameters in enumerate(zero.fp16_groups):
        master, at = zero.fp32_partitioned_groups_flat[number], 0
        for each in parameters:
            span, weight = _span(each), part_of(each).held
            is_copy = number not in zero.aliased_fp32_sub_groups
            place = span._replace(at=at), weight if is_copy else None
            member = Member(id(each), each.dtype, span.shape, master, True, *place)
            groups[zero.sub_group_to_group_id[number]].append(member)
            at += each.partition_numel()
    return groups


def _flattened(zero: Any, number: int) -> Iterator[Member]:
    if type(zero).__name__ == BF16:
        parameters = placed = zero.bf16_groups[number]
        starts = list(accumulate((each.numel() for each in placed), initial=0))
        master, weights = zero.fp32_groups_flat_partition[number], zero.bf16_partitioned_groups
    else:
        parameters, placed = zero.bit16_groups[number], zero.round_robin_bit16_groups[number]
        starts = zero.round_robin_bit16_offsets[number]
        master = zero.single_partition_of_fp32_groups[number]
        weights = zero.parallel_partitioned_bit16_groups
    offsets = dict(zip(map(id, placed), starts, strict=False))
    rank = distributed.get_rank(zero.real_dp_process_group[number])
    for each in parameters:
        span = Span.within(each.shape, offsets[id(each)], master.numel(), rank)
        weight = span.part_of(weights[number][rank]).held
        yield Member(id(each), each.dtype, span.shape, master, True, span, weight)


def gradients(zero: Any) -> dict[str, Any]:
    """Return the gradients that this rank has summed since the last update. They are not copied."""
    found: dict[str, Any]
    if type(zero).__name__ == STAGE_3:
        written, parts = zero._offload_boundary_param_ids, _gradient_parts(zero)
        numbered = enumerate(chain(*zero.fp16_groups))
        found = {"parts": {n: parts[each.ds_id] for n, each in numbered if each.ds_id in written}}
    elif type(zero).__name__ == BF16:
        flags = zero.fp32_groups_has_gradients
        is_pending = any(chain(*flags))
        found = {"flat": zero.fp32_groups_gradients_flat, "flags": flags} if is_pending else {}
    else:
        parameters = list(chain(*zero.bit16_groups))
        compact = {
            n: getattr(x, "flat_partition", None) for n, x in zero.averaged_gradients.items()
        }
        found = {
            "own": _present(enumerate(each.grad for each in parameters)),
            "own_sums": _present(enumerate(each.grad_accum for each in parameters)),
            "reduced": _present(zero.all_grad_tensors.items()),
            "compact": _present(compact.items()),
        }
        if zero.cpu_offload and zero._offload_accumulated_param_ids:
            found["host"] = {key: sorted(getattr(zero, name)) for key, name in _OFFLOADED.items()}
            found["host"]["sums"] = _present(enumerate(_host_sums(zero)))
    return {key: value for key, value in found.items() if value}


def set_gradients(zero: Any, saved: Mapping[str, Any]) -> None:
    """Make the summed gradients those that ``gradients`` has returned."""
    zero.zero_grad()
    if type(zero).__name__ == STAGE_3:
        parameters, parts = list(chain(*zero.fp16_groups)), _gradient_parts(zero)
        for number, gradient in saved.get("parts", {}).items():
            parts[parameters[number].ds_id].copy_(gradient)
            zero._offload_boundary_param_ids.add(parameters[number].ds_id)
    elif type(zero).__name__ == BF16:
        zero.clear_hp_grads()
        for number, gradient in enumerate(saved.get("flat", ())):
            zero.fp32_groups_gradients_flat[number].copy_(gradient)
            zero.fp32_groups_has_gradients[number] = saved["flags"][number]
    else:
        _set_flat_gradients(zero, saved)


def _set_flat_gradients(zero: Any, saved: Mapping[str, Any]) -> None:
    parameters = list(chain(*zero.bit16_groups))
    device = parameters[0].device
    for key, name in (("own", "grad"), ("own_sums", "grad_accum")):
        for number, gradient in saved.get(key, {}).items():
            setattr(parameters[number], name, gradient.to(device))
    reduced = saved.get("reduced", {}).items()
    zero.all_grad_tensors = {number: [x.to(device) for x in each] for number, each in reduced}
    zero.averaged_gradients = {}
    for number, gradient in saved.get("compact", {}).items():
        zero._get_compact_grad_partition_buffer(number).flat_partition.copy_(gradient)
    if zero.cpu_offload:
        host = saved.get("host", {})
        for key, name in _OFFLOADED.items():
            setattr(zero, name, set(host.get(key, ())))
        for number, gradient in host.get("sums", {}).items():
            # The first use of a group's buffer makes it.
            zero._get_cpu_offload_accumulator_slice(zero.params_in_partition[number][0])
            _host_sums(zero)[number].copy_(gradient)


def _host_sums(zero: Any) -> list[Any]:
    zero._wait_for_offload_copies()
    if not zero.low_precision_master_weights_and_grads:
        return list(zero.accumulated_grads_in_cpu)
    pairs = zip(zero.single_partition_of_fp32_groups, zero.params_in_partition, strict=True)
    return [master.grad if parameters else None for master, parameters in pairs]


def _gradient_parts(zero: Any) -> Any:
    return zero._DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition


def _present(items: Any) -> dict[int, Any]:
    return {number: value for number, value in items if value is not None}
