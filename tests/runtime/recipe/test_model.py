from types import SimpleNamespace

import pytest

from hostprep.errors import RefusalError
from hostprep.protocol.recipe_settings import LoraSettings
from tests.models.toys import DENSE, config_of

pytestmark = pytest.mark.training


def configured(config):
    import transformers

    return transformers.AutoConfig.for_model(**config)


@pytest.mark.parametrize(
    ("config", "is_taken"),
    [
        (config_of("llama"), True),
        (config_of("llama", head_dim=512), False),
        (DENSE | {"model_type": "gpt_oss"}, False),
        (config_of("gemma3"), False),
    ],
)
def test_flash_attention_is_chosen_only_for_a_model_that_it_serves_whole(config, is_taken):
    from hostprep.runtime.recipe.model import takes_flash_attention

    assert takes_flash_attention(configured(config)) == is_taken


@pytest.mark.parametrize(
    ("family", "lora", "complaint"),
    [
        ("llama", LoraSettings(4, None, 0, ["qproj"]), "no linear layer 'qproj', only down_proj, "),
        ("qwen3_moe", LoraSettings(4, None, 0.1, ["gate_proj", "up_proj"]), "recipe.lora: .*dropout"),
    ],
)
def test_an_adapter_that_cannot_be_made_is_refused_without_the_weights(family, lora, complaint):
    from hostprep.runtime.recipe.adapter import rehearse_adapter

    settings = SimpleNamespace(method="lora", lora=lora, revision=None, trust_remote_code=False)
    with pytest.raises(RefusalError, match=complaint):
        rehearse_adapter(settings, configured(config_of(family)), SimpleNamespace(deepspeed=None))
