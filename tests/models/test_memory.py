import json
import subprocess
import sys

import pytest

from hostprep.models.hardware import Hardware
from hostprep.models.memory import Workload, layer_activations, memory_of
from hostprep.models.reading import parse_model
from hostprep.models.strategies import DDP, PRESETS, Strategy
from tests.models.toys import build, config_of, save_toy

pytestmark = pytest.mark.training

WIDE = {"hidden_size": 256, "intermediate_size": 896, "num_attention_heads": 8, "num_key_value_heads": 8}


def model_of(config):
    return parse_model(json.dumps(config), "config.json")


@pytest.mark.parametrize(("nodes", "gpus"), [(1, 1), (1, 4), (4, 8)])
def test_model_state_agrees_with_deepspeeds_estimators(nodes, gpus):
    from deepspeed.runtime.zero.stage3 import estimate_zero3_model_states_mem_needs, model_to_params
    from deepspeed.runtime.zero.stage_1_and_2 import estimate_zero2_model_states_mem_needs

    config, hardware = config_of("llama", **WIDE), Hardware(nodes, gpus, "GPU", 0, 0)
    total, largest = model_to_params(build(config))
    shape = {"num_gpus_per_node": gpus, "num_nodes": nodes, "additional_buffer_factor": 1}
    for strategy in (*(each for each in PRESETS.values() if each.stage > 1), Strategy("own", 3, True)):
        offload = {"cpu_offload": strategy.offloads_optimizer}
        if strategy.stage == 2:
            host, gpu = estimate_zero2_model_states_mem_needs(total, **offload, **shape)
        else:
            offload["cpu_offload_params"] = strategy.offloads_weights
            host, gpu, _ = estimate_zero3_model_states_mem_needs(total, largest, **offload, **shape)
        ours = memory_of(model_of(config), Workload(), strategy, hardware)
        assert ours.model_state == gpu
        # On several nodes, its figure for stage 2 is for loading in fp32, which the recipe never does.
        if strategy.offloads_optimizer and (strategy.stage == 3 or nodes == 1):
            assert ours.offloaded == host


@pytest.mark.parametrize("method", ["full", "lora"])
@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma2", "gpt_neox", "mixtral"])
def test_a_layers_activations_are_close_to_what_autograd_keeps(family, method):
    import torch
    from peft import LoraConfig, get_peft_model

    def kept(layers):
        model = build(config_of(family, **WIDE, num_hidden_layers=layers), dtype=torch.bfloat16).train()
        if method == "lora":
            targets = [part.name for part in described.adapted([])]
            model = get_peft_model(model, LoraConfig(r=16, target_modules=targets))
        weights, storages = {weight.untyped_storage().data_ptr() for weight in model.parameters()}, {}

        def note(tensor):
            if tensor.untyped_storage().data_ptr() not in weights:
                storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor), torch.autocast("cpu"):
            model(torch.randint(272, (1, tokens)), use_cache=False)
        return sum(storage.nbytes() for storage in storages.values())

    tokens, described = 128, model_of(config_of(family, **WIDE))
    measured = (kept(2) - kept(1)) / tokens
    assert 0.75 < layer_activations(described, Workload(method)) / measured < 1.5


def test_four_bit_weights_take_what_bitsandbytes_stores(tmp_path):
    import transformers

    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    folder = save_toy(tmp_path, "mixtral", **WIDE)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, dtype="bfloat16"
    )
    stored = sum(tensor.nbytes for tensor in loaded.state_dict().values())

    model, work = model_of(config_of("mixtral", **WIDE)), Workload("qlora")
    adapter = 16 * model.adapter_parameters(work.lora_rank, [])
    assert memory_of(model, work, DDP, Hardware(1, 1, "GPU", 0, 0)).model_state - adapter == pytest.approx(
        stored, 0.01
    )


def test_fit_needs_no_torch_for_a_common_family(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config_of("deepseek_v3")))
    command = [sys.executable, "-X", "importtime", "-m", "hostprep", "model", "fit", tmp_path, "--gpus", "T4"]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr.split()
    assert "hostprep.models.fit" in imported
    assert not {"torch", "transformers", "ansible"} & set(imported)
