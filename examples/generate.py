"""Generate text greedily on the simulator, with a KV cache. One compiled program serves the prompt and every step."""

import argparse

import torch
import transformers

import tilefwk as tw


class Step(torch.nn.Module):
    """New tokens and the cache in, the next token and the cache out. The cache is plain tensors."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens, past):
        cache = transformers.DynamicCache()
        for layer, (keys, values) in enumerate(past):
            cache.update(keys, values, layer)
        logits = self.model(tokens, past_key_values=cache, use_cache=True, logits_to_keep=1).logits
        return logits.argmax(-1), [(layer.keys, layer.values) for layer in cache.layers]


def blank_cache(config, length):
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    shape = (1, heads, length, width)
    return [(torch.zeros(shape), torch.zeros(shape)) for _ in range(config.num_hidden_layers)]


def compile_step(model, limit=512):
    new, old = torch.export.Dim("new", min=1, max=limit), torch.export.Dim("old", min=0, max=limit)
    example = (torch.zeros(1, 3, dtype=torch.int64), blank_cache(model.config, 5))
    dynamic = ({1: new}, [({2: old}, {2: old})] * model.config.num_hidden_layers)
    with torch.no_grad():
        return tw.from_torch(torch.export.export(Step(model), example, dynamic_shapes=dynamic))


def generate(step, config, tokens, count):
    past = blank_cache(config, 0)
    for _ in range(count):
        tokens, past = step(tokens, past)
        yield tokens.item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The best way to learn a language is")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--tokens", type=int, default=20)
    options = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        options.model, attn_implementation="eager", dtype=torch.float32
    ).eval()
    prompt = tokenizer(options.prompt, return_tensors="pt")
    step = compile_step(model)

    print(options.prompt, end="", flush=True)
    ours = []
    for token in generate(step, model.config, prompt.input_ids, options.tokens):
        ours.append(token)
        print(tokenizer.decode(token), end="", flush=True)

    model.generation_config.eos_token_id = None  # Like the loop above, go on to the count.
    theirs = model.generate(**prompt, do_sample=False, max_new_tokens=options.tokens)[0, -options.tokens :].tolist()
    assert ours == theirs, f"PyTorch gives {tokenizer.decode(theirs)!r}"
    time = step.profile(prompt.input_ids[:, :1], blank_cache(model.config, options.tokens)).time_us
    print(f"\n\n{len(ours)} tokens, the same as PyTorch's, from one program; a step is modelled at {time:,.0f} us")


if __name__ == "__main__":
    main()
