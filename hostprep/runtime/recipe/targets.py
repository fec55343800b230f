"""Which layers get an adapter. The recipe and the fit go by the same rule."""

import re
from collections.abc import Sequence

NOT_TEXT = r"(.*\.)?(vision|visual|audio|multi_modal|embed_vision|embed_audio)\w*(\..*)?"
# A target by these names also reaches the stacked experts.
FUSED_EXPERTS = {
    **dict.fromkeys(("gate_proj", "up_proj", "gate_up_proj", "w1", "w3"), "gate_up_proj"),
    **dict.fromkeys(("down_proj", "w2"), "down_proj"),
}


def is_adapted(path: str, targets: Sequence[str], has_experts: bool) -> bool:
    if targets:
        return any(f".{path}".endswith(f".{target}") for target in targets)
    # An adapter for each of thousands of experts would be a large model of its own.
    return not has_experts or bool(re.search("attn|attention", path))
