"""`--tune full`: float32 decoder layers, with their gradients and Adam state, split among the processes by FSDP2."""

import copy

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from ..models.backbone import Backbone
from ..models.layers import DecoderStack, fork


def sharded_copy(backbone: Backbone) -> DecoderStack:
    """It computes in the backbone's dtype. Made a layer at a time, so the float32 whole is never on one device."""
    mesh = init_device_mesh(backbone.device.type, (dist.get_world_size(),))
    precision = MixedPrecisionPolicy(backbone.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    stack = fork(backbone.stack)
    for number, layer in enumerate(backbone.stack.layers):
        stack.layers[number] = copy.deepcopy(layer).float().requires_grad_()
        sharded = fully_shard(stack.layers[number], mesh=mesh, mp_policy=precision)
        # Losses are already divided by the whole team's tokens, so gradients add up.
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)
    fully_shard(stack, mesh=mesh, mp_policy=precision)
    return stack


def is_sharded(tensor: Tensor) -> bool:
    return isinstance(tensor, DTensor)


def whole(tensor: Tensor) -> Tensor:
    """A collective if the tensor is sharded."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def own_part(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def placed_like(tensor: Tensor, weight: Tensor) -> Tensor:
    """A whole tensor that every process has, split as `weight` is."""
    tensor = tensor.to(weight.device, copy=True)
    if isinstance(weight, DTensor) and tensor.shape == weight.shape:
        return distribute_tensor(tensor, weight.device_mesh, weight.placements, src_data_rank=None)
    return tensor
