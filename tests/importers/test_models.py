"""Whole models: real ones where that is quick, and small ones with random weights. `make models` runs the real four."""

import copy

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM

import tilefwk as tw
from benchmarks import models
from examples import generate_compiled
from examples.generate import compile_step, generate
from tests.passes.support import reads_on_the_host
from tests.vendor.support import check_device_headers, needs_toolchain, skip_unless

VOCABULARY = 96
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
SMALL = {
    "gpt2": {"n_embd": 32, "n_head": 4},
    "llama": {**SIZES, "num_key_value_heads": 2, "tie_word_embeddings": True},
    "mamba2": {"hidden_size": 32, "state_size": 16, "num_heads": 4, "head_dim": 16, "n_groups": 2, "chunk_size": 16},
}
EXPERTS = {**SIZES, "num_key_value_heads": 4, "moe_intermediate_size": 16, "num_experts_per_tok": 2}
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
MIXTURES = {
    "qwen3_moe": {**EXPERTS, "num_experts": 8, "head_dim": 8},
    "deepseek_v3": {
        **EXPERTS,
        **LATENT,
        "n_routed_experts": 8,
        "n_group": 4,
        "topk_group": 2,
        "first_k_dense_replace": 0,
    },
}


def small(kind, attention="eager", layers=1):
    torch.manual_seed(0)
    sizes = (SMALL | MIXTURES)[kind]
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": None, "eos_token_id": None}
    config = transformers.AutoConfig.for_model(
        kind, num_hidden_layers=layers, use_cache=False, initializer_range=0.2, **tokens, **sizes
    )
    return AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()


def imported(model, **options):
    return tw.from_torch(models.export(model, models.text_inputs(2, 16, VOCABULARY)), **options)


def check(program, model, inputs):
    assert models.error(program(**inputs), model, inputs) < 1e-5


def imported_and_checked(model):
    program = imported(model)
    for shape in ((1, 1), (3, 37)):
        check(program, model, models.text_inputs(*shape, VOCABULARY))
    return program


def real(key):
    spec = models.MODELS[key]
    try:
        return spec.load(spec.name)
    except OSError as error:
        return skip_unless(False, f"{spec.name} cannot be downloaded: {error}")


@pytest.mark.download
def test_minilm_with_its_real_weights():
    model = real("MiniLM")
    program = imported(model)
    for shape in models.TEXT_SHAPES:
        check(program, model, inputs := models.text_inputs(*shape))
        assert program.profile(**inputs).launches <= 12 * model.config.num_hidden_layers


@pytest.mark.parametrize(("kind", "attention"), [("gpt2", "eager"), ("gpt2", "sdpa"), ("llama", "sdpa")])
def test_small_language_models(kind, attention):
    imported_and_checked(small(kind, attention))


@pytest.mark.parametrize("kind", MIXTURES)
def test_mixtures_of_experts_as_they_load(kind):
    program = imported_and_checked(small(kind, attention=None))
    assert not reads_on_the_host(program)


@pytest.mark.parametrize("route", ["as it loads", "on the library's kernel"])
def test_qwen3_nexts_linear_attention(route):
    from examples import qwen3_next  # It compiles its kernel as it loads.

    torch.manual_seed(0)
    config = copy.deepcopy(qwen3_next.config)
    config.update({"num_hidden_layers": 1, "layer_types": ["linear_attention"], "mlp_only_layers": [0]})
    config.intermediate_size = 48
    model = AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    if route == "as it loads":
        ours, shapes = torch.compile(model, backend="tilefwk", fullgraph=True), [(1, 70)]
    else:
        ours, shapes = qwen3_next.compile_model(model), [(1, 1), (2, 70)]
    for shape in shapes:
        tokens = torch.randint(VOCABULARY, shape)
        torch.testing.assert_close(ours(tokens).logits, model(tokens).logits, rtol=1e-4, atol=1e-4)


def test_mamba_2_as_it_loads_serves_any_count_of_chunks():
    model = small("mamba2", attention=None).requires_grad_(False)
    # The model branches on whether it pads its last chunk, and torch on whether there are several. Here both hold.
    example, dynamic = torch.zeros(2, 37, dtype=torch.int64), dict.fromkeys((0, 1), torch.export.Dim.AUTO)
    program = tw.from_torch(torch.export.export(model, (example,), dynamic_shapes=(dynamic,)))
    for shape in ((1, 19), (3, 70), (2, 201)):
        tokens = torch.randint(VOCABULARY, shape)
        torch.testing.assert_close(program(tokens).logits, model(tokens).logits, rtol=1e-4, atol=1e-4)


def test_a_layer_adds_few_launches_and_no_kernel():
    short, long = imported_and_checked(small("llama", layers=2)), imported(small("llama", layers=3))
    for inputs in (models.text_inputs(*shape, VOCABULARY) for shape in models.TEXT_SHAPES):
        assert long.profile(**inputs).launches - short.profile(**inputs).launches <= 12
    assert len(long.tiles.kernels) <= len(short.tiles.kernels)


def test_a_small_resnet():
    model = models.ResNet18(width=4, classes=10).eval()
    program = tw.from_torch(models.export(model, models.image_inputs(2, 3, 40, 40)))
    for batch in (1, 3):
        check(program, model, models.image_inputs(batch, 3, 40, 40))


@pytest.mark.parametrize(("kind", "layers"), [("gpt2", 2), ("llama", 1)])
def test_generation_with_a_cache(kind, layers):
    model, prompt = small(kind, layers=layers), torch.tensor([[5, 17, 3, 80]])
    expected = model.generate(prompt, do_sample=False, max_new_tokens=8)[0, 4:].tolist()
    assert len(set(expected)) > 2
    assert list(generate(compile_step(model), model.config, prompt, 8)) == expected


def test_generate_with_a_static_cache_compiles_one_program_for_all_steps():
    model, prompt = small("llama", attention=None), {"input_ids": torch.tensor([[5, 17, 3, 80]])}
    tokens, calls = generate_compiled.generate(model, prompt, 8)
    assert tokens == generate_compiled.greedily(model, prompt, 8)
    assert len(set(tokens[0])) > 2
    assert len(calls) == 8
    assert len({program for program, _ in calls[1:]}) == 1


@needs_toolchain
@pytest.mark.download
def test_the_vendors_headers_accept_distilgpt2_and_run_a_block_of_it():
    model = real("distilgpt2")
    block = model.transformer
    block.h, block.config.n_layer = block.h[:2], 2  # More layers add no kernel.
    check_device_headers(imported(model).tiles)
    block.h, block.config.n_layer = block.h[:1], 1
    check(imported(block, backend="pto-cpu"), block, models.text_inputs(2, 7))
