"""The bytes that one way of training a model takes. docs/fit.md has the formulas and what checks them."""

from dataclasses import dataclass, field

from hostprep.models.hardware import GIB, Hardware
from hostprep.models.model import Model
from hostprep.models.strategies import Strategy
from hostprep.protocol.recipe_settings import Method
from hostprep.runtime.host_memory import STANDBY_BYTES

_FP32 = 4
_ADAM = 8
# NF4, a byte of scale for each 64 weights, and a float for each 256 scales.
_FOUR_BIT = 0.5 + 1 / 64 + 4 / (64 * 256)
# DeepSpeed's own margin for pinned buffers and copies of what it offloads.
_OFFLOAD_MARGIN = 1.5
_PROCESS = 2 * GIB  # of host memory, for torch and its libraries
_CUDA_CONTEXT = GIB
_BUCKET, _LIVE_PARAMETERS = 200_000_000, 1_000_000_000  # the presets'
_LOSS_TOKENS, _LOSS_WORDS = 4096, 32768  # TRL computes the loss in pieces of this size
_LOGIT = 12  # bytes, with its copies in fp32 and its gradient


@dataclass(frozen=True)
class Workload:
    method: Method = "full"
    sequence_length: int = 2048
    batch_size: int = 1  # on each GPU
    gradient_checkpointing: bool = True
    lora_rank: int = 16
    lora_targets: list[str] = field(default_factory=list)
    weight_bytes: int = 2  # 4 without mixed precision
    optimizer_bytes: int = _ADAM  # for each trained parameter

    @property
    def tokens(self) -> int:
        return self.sequence_length * self.batch_size


@dataclass(frozen=True)
class MemoryEstimate:
    model_state: int  # on each GPU: weights, gradients and optimizer state
    activations: int
    buffers: int
    offloaded: int  # model state on each host
    host: int  # all that a host needs
    checkpoint: int
    save_buffers: int  # on the host that holds the most. A job does without these two where they do not fit.
    standby: int

    @property
    def gpu(self) -> int:
        return self.model_state + self.activations + self.buffers


def trained_parameters(model: Model, work: Workload) -> int:
    if work.method == "full":
        return model.loaded_parameters
    return model.adapter_parameters(work.lora_rank, work.lora_targets)


def whole_logits(model: Model, work: Workload) -> int:
    """What a script pays that leaves the loss to transformers."""
    return work.tokens * model.vocabulary * _LOGIT


def memory_of(model: Model, work: Workload, strategy: Strategy, hardware: Hardware) -> MemoryEstimate:
    trained, width = trained_parameters(model, work), work.weight_bytes
    weights = _weights(model, work, strategy)
    master = (_FP32 + work.optimizer_bytes) * trained
    if not strategy.in_recipe:
        on_gpu, offloaded = _sharded_qlora(model, work, strategy, hardware)
        checkpoint, saving = master, int(weights)  # one rank of a node loads it, on the host
    elif strategy.stage is None:
        on_gpu, offloaded = _without_deepspeed(model, work, strategy, hardware), 0.0
        checkpoint, saving = master, _FP32 * trained
        if strategy.is_fsdp and hardware.gpu:  # each rank loads all of it on the host before it is sharded
            saving = max(saving, int(weights) * hardware.processes)
    else:
        on_gpu, offloaded = _under_deepspeed(model, work, strategy, hardware)
        # The weights for from_pretrained; below stage 3, DeepSpeed keeps a second copy of them.
        checkpoint = master + width * trained * (1 if strategy.stage == 3 else 2)
        if work.method == "qlora":  # their scales go along, under stage 3 in each rank's file
            checkpoint += model.linear_parameters // 64 * (hardware.world_size if strategy.stage == 3 else 1)
        # Below stage 3, each rank clones the whole model to its host in order to save it.
        saving = int(width * trained if strategy.stage == 3 else weights * hardware.processes)
    if work.method == "qlora" and strategy.shards_weights and strategy.in_recipe:
        on_gpu = max(on_gpu, weights)  # each rank loads and quantizes all of it before it is sharded
    host = offloaded * _OFFLOAD_MARGIN + saving + _PROCESS * hardware.processes
    activations, buffers = _activations(model, work, strategy), _buffers(model, work, strategy, hardware)
    optional = _save_buffers(checkpoint, master, strategy, hardware), STANDBY_BYTES * (hardware.processes + 1)
    return MemoryEstimate(int(on_gpu), activations, buffers, int(offloaded), int(host), checkpoint, *optional)


def _save_buffers(checkpoint: int, sharded: int, strategy: Strategy, hardware: Hardware) -> int:
    """The first node writes all that is not sharded. FSDP's own writer takes no buffers."""
    if strategy.is_fsdp or not strategy.in_recipe:
        return 0
    return checkpoint if strategy.stage is None else checkpoint - sharded + sharded // hardware.nodes


def _weights(model: Model, work: Workload, strategy: Strategy) -> float:
    """One whole copy as it is loaded, without an adapter."""
    if work.method == "qlora":
        linear = model.linear_parameters
        return linear * _FOUR_BIT + (model.loaded_parameters - linear) * work.weight_bytes
    is_master = strategy.is_fsdp or (work.method == "full" and strategy.stage is None)
    return model.loaded_parameters * (_FP32 if is_master else work.weight_bytes)


def _without_deepspeed(model: Model, work: Workload, strategy: Strategy, hardware: Hardware) -> float:
    trained = trained_parameters(model, work)
    adapter = 0 if work.method == "full" else _FP32 * trained
    state = _weights(model, work, strategy) + adapter + (_FP32 + work.optimizer_bytes) * trained
    if not strategy.is_fsdp:
        return state
    return _gathered_by_fsdp(model, work) + state / hardware.world_size


def _gathered_by_fsdp(model: Model, work: Workload) -> int:
    """The layer at work and the next."""
    return 2 * work.weight_bytes * max(model.largest_module, model.loaded_parameters // model.layers)


def _sharded_qlora(
    model: Model, work: Workload, strategy: Strategy, hardware: Hardware
) -> tuple[float, float]:
    """On each GPU and on each host. The embeddings and the head stay gathered, also in fp32."""
    adapter = (2 * _FP32 + work.optimizer_bytes) * trained_parameters(model, work)
    state = _weights(model, work, strategy) + adapter
    ends = 2 * model.vocabulary * model.hidden * (_FP32 + work.weight_bytes)
    gathered = _gathered_by_fsdp(model, work) + ends
    if strategy.offloads_weights:
        return gathered, state / hardware.nodes
    return gathered + state / hardware.world_size, 0


def _under_deepspeed(
    model: Model, work: Workload, strategy: Strategy, hardware: Hardware
) -> tuple[float, float]:
    """On each GPU and on each host. For full fine-tuning these are the sums of DeepSpeed's estimators."""
    trained, width, ranks = trained_parameters(model, work), work.weight_bytes, hardware.world_size
    weights = _weights(model, work, strategy) + (0 if work.method == "full" else width * trained)
    gradients = width * trained
    optimizer = (2 * _FP32 + work.optimizer_bytes) * trained  # with fp32 weights and gradients
    kept = 0 if strategy.offloads_optimizer else optimizer
    offloaded = optimizer - kept + (weights if strategy.offloads_weights else 0)
    if strategy.stage == 3:
        gathered = model.largest_module * width * (2 if work.method == "full" else 1)
        on_gpu = gathered + (kept + (0 if strategy.offloads_weights else weights)) / ranks
    elif strategy.stage == 2:
        on_gpu = weights + (kept and kept + gradients) / ranks
    else:
        on_gpu = weights + gradients + kept / (ranks if strategy.stage == 1 else 1)
    return on_gpu, offloaded / hardware.nodes


def layer_activations(model: Model, work: Workload) -> int:
    """Bytes for each token that one layer keeps for the backward pass, under flash attention or SDPA."""
    # A frozen layer keeps no input, and its adapter keeps one instead.
    kept = model.norm_bytes * model.hidden + work.weight_bytes * (
        4 * model.attention_width + 4 * model.feed_forward_width
    )
    if model.experts:
        kept += 3 * work.weight_bytes * model.experts.chosen * model.hidden
    return kept


def _activations(model: Model, work: Workload, strategy: Strategy) -> int:
    layer = layer_activations(model, work)
    stream = _FP32 if work.method == "full" and strategy.stage is None else work.weight_bytes
    kept = model.layers * (model.hidden * stream if work.gradient_checkpointing else layer)
    loss = min(work.tokens, _LOSS_TOKENS) * min(model.vocabulary, _LOSS_WORDS) * _LOGIT
    if not strategy.in_recipe:
        loss = whole_logits(model, work)
    head_gradient = _FP32 * model.vocabulary * model.hidden if work.method == "full" else 0
    # The layer that is being differentiated has its gradients beside it, and by then the loss is done.
    return work.tokens * kept + max(2 * work.tokens * layer, loss + head_gradient)


def _buffers(model: Model, work: Workload, strategy: Strategy, hardware: Hardware) -> int:
    trained, width = trained_parameters(model, work), work.weight_bytes
    if strategy.shards_weights:
        own = width * min(model.loaded_parameters, _LIVE_PARAMETERS)
    elif strategy.stage is not None:
        own = 3 * width * min(trained, _BUCKET)
    else:
        # DDP's buckets, and autocast's copy of the weights.
        own = trained * ((_FP32 if hardware.world_size > 1 else 0) + (width if width < _FP32 else 0))
    return own if hardware.gpu is None else own + _CUDA_CONTEXT
