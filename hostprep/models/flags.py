"""What else to know before training a model on this hardware."""

from collections.abc import Iterator
from dataclasses import dataclass

from hostprep.models.hardware import GIB, Hardware
from hostprep.models.memory import Workload, whole_logits
from hostprep.models.model import Model
from hostprep.protocol.recipe_settings import Method, why_untrainable
from hostprep.wording import count_text, size_text

# ZeRO-3 moves every weight to every GPU in each step. Beyond these sizes that takes longer than the work.
_MOST_IDLE_WEIGHTS = 100e9
_MOST_DENSE_WEIGHTS = 150e9


@dataclass(frozen=True)
class Flag:
    id: str
    text: str


def flags_of(model: Model, work: Workload, hardware: Hardware, methods: list[Method]) -> Iterator[Flag]:
    for method in methods:
        if reason := why_untrainable(model.quantization, method):
            yield Flag("quantized", f"{reason} The figures are for those.")
            break
    if reason := why_too_long(model, work):
        yield Flag("sequence-length", reason)
    if model.experts:
        yield Flag(
            "expert-blocks",
            "Under ZeRO-3 or FSDP each block of experts must be kept whole, or ranks that route "
            "differently hang. The recipe sees to that. In your own script, call "
            "deepspeed.utils.set_z3_leaf_modules, or have FSDP wrap whole layers.",
        )
        if "qlora" in methods:
            yield Flag(
                "experts-not-quantized",
                "QLoRA saves little here: bitsandbytes quantizes linear layers, and transformers' stacked "
                "experts stay in 16 bits.",
            )
        if model.parameters - model.active_parameters > _MOST_IDLE_WEIGHTS:
            yield Flag(
                "expert-parallelism",
                "This model calls for expert parallelism, which takes a script of your own. "
                f"ZeRO-3 gathers all {count_text(model.parameters)} weights for each batch, of which a token "
                f"uses {count_text(model.active_parameters)}.",
            )
    if model.active_parameters > _MOST_DENSE_WEIGHTS:
        yield Flag(
            "pipeline-parallelism",
            "This size calls for pipeline or tensor parallelism, which takes a script of your own.",
        )
    if not hardware.has_bf16:
        text = f"{hardware.gpu} has no bf16, so it trains in fp16, where some models overflow."
        yield Flag("no-bf16", text)
    if (logits := whole_logits(model, work)) > GIB:
        yield Flag(
            "logits",
            "The recipe computes the loss in pieces. A plain Trainer script needs up to "
            f"{size_text(logits)} more on each GPU, for the logits.",
        )
    yield from (Flag("assumed", text) for text in (*model.caveats, *hardware.assumptions))


def why_too_long(model: Model, work: Workload) -> str | None:
    if model.positions is None or work.sequence_length <= model.positions:
        return None
    return (
        f"The model has learned {model.positions} positions, so it cannot take {work.sequence_length} tokens."
    )
