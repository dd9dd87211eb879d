"""Whole models: real ones where that is quick, and small ones with random weights. `make models` runs the real four."""

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM

import tilefwk as tw
from benchmarks import models
from examples.generate import compile_step, generate
from tests.vendor.support import check_device_headers, needs_toolchain, skip_unless

VOCABULARY = 96
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
SMALL = {
    "gpt2": {"n_embd": 32, "n_head": 4},
    "llama": {**SIZES, "num_key_value_heads": 2, "tie_word_embeddings": True},
}


def small(kind, attention="eager", layers=2):
    torch.manual_seed(0)
    sizes = SMALL[kind]
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": None, "eos_token_id": None}
    config = transformers.AutoConfig.for_model(
        kind, num_hidden_layers=layers, use_cache=False, initializer_range=0.2, **tokens, **sizes
    )
    return AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()


def imported(model, **options):
    return tw.from_torch(models.export(model, models.text_inputs(2, 16, VOCABULARY)), **options)


def check(program, model, inputs):
    assert models.error(program(**inputs), model, inputs) < 1e-5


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
        check(program, model, models.text_inputs(*shape))
    assert len(models.launches(program)) <= 12 * model.config.num_hidden_layers


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("kind", SMALL)
def test_small_language_models(kind, attention):
    model = small(kind, attention)
    program = imported(model)
    for shape in ((1, 1), (3, 37)):
        check(program, model, models.text_inputs(*shape, VOCABULARY))


def test_a_layer_adds_few_launches_and_no_kernel():
    short, long = (imported(small("llama", layers=layers)) for layers in (2, 3))
    assert len(models.launches(long)) - len(models.launches(short)) <= 12
    assert len(long.tiles.kernels) == len(short.tiles.kernels)


def test_a_small_resnet():
    torch.manual_seed(0)
    model = models.ResNet18(width=4, classes=10).eval()
    program = tw.from_torch(models.export(model, models.image_inputs(2, 3, 40, 40)))
    for batch in (1, 3):
        check(program, model, models.image_inputs(batch, 3, 40, 40))


@pytest.mark.parametrize("kind", SMALL)
def test_generation_with_a_cache(kind):
    model, prompt = small(kind), torch.tensor([[5, 17, 3, 80]])
    expected = model.generate(prompt, do_sample=False, max_new_tokens=8)[0, 4:].tolist()
    assert len(set(expected)) > 2
    assert list(generate(compile_step(model), model.config, prompt, 8)) == expected


@needs_toolchain
@pytest.mark.download
def test_the_vendors_headers_accept_distilgpt2_and_run_a_block_of_it():
    model = real("distilgpt2")
    check_device_headers(imported(model).tiles)
    block = model.transformer
    block.h, block.config.n_layer = block.h[:1], 1
    check(imported(block, backend="pto-cpu"), block, models.text_inputs(2, 7))
