"""transformers' own `generate`, with a static cache, under `torch.compile`. One program serves every step."""

import argparse

import torch
import transformers


def generate(model, prompt, count):
    """The new tokens, and for each the program that gave it and that program's arguments."""
    calls, forward = [], model.forward
    options = {"on_call": lambda program, arguments: calls.append((program, arguments))}
    model.forward = torch.compile(forward, backend="tilefwk", fullgraph=True, options=options)
    try:
        return greedily(model, prompt, count), calls
    finally:
        model.forward = forward


def greedily(model, prompt, count):
    settings = {"do_sample": False, "min_new_tokens": count, "max_new_tokens": count, "use_cache": True}
    return model.generate(**prompt, **settings, cache_implementation="static")[:, -count:].tolist()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The best way to learn a language is")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--tokens", type=int, default=20)
    options = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).eval()
    prompt = tokenizer(options.prompt, return_tensors="pt")
    ours, calls = generate(model, prompt, options.tokens)
    print(options.prompt + tokenizer.decode(ours[0]))

    theirs = greedily(model, prompt, options.tokens)
    assert ours == theirs, f"PyTorch gives {tokenizer.decode(theirs[0])!r}"
    (step, arguments), programs = calls[-1], {program for program, _ in calls}
    print(
        f"\n{options.tokens} tokens, the same as PyTorch's, from {len(programs)} programs; "
        f"a step is modelled at {step.profile(*arguments).time_us:,.0f} us"
    )


if __name__ == "__main__":
    main()
