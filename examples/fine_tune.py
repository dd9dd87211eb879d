"""Fine-tune a text encoder to tell praise from blame. The forward pass, the backward pass and AdamW are all compiled.

A twin trains in eager PyTorch, and their losses must agree at each step.
"""

import argparse
import copy

import torch
import transformers

REVIEWS = {
    "A warm, funny film that I would gladly see again.": 1,
    "Two hours of my life that I will never get back.": 0,
    "The acting is superb from start to finish.": 1,
    "Dull, muddled and far too long.": 0,
}
RATE = 1e-4


def losses(model, tokens, labels, steps, compile=lambda function: function):
    optimiser = torch.optim.AdamW(model.parameters(), RATE)
    forward = compile(lambda: torch.nn.functional.cross_entropy(model(**tokens).logits, labels))
    update = compile(optimiser.step)
    for _ in range(steps):
        loss = forward()
        loss.backward()
        update()
        optimiser.zero_grad()
        yield loss.item()


def fine_tune(model, tokens, labels, steps):
    """The losses, and the profile of each program that ran."""
    profiles = {}

    def on_call(program, arguments):
        if program not in profiles:
            profiles[program] = program.profile(*arguments)

    def compile(function):
        return torch.compile(function, backend="tilefwk", options={"on_call": on_call})

    found, expected = [], list(losses(copy.deepcopy(model), tokens, labels, steps))
    for ours, theirs in zip(losses(model, tokens, labels, steps, compile), expected, strict=True):
        print(f"loss {ours:.6f}, and {theirs:.6f} in PyTorch", flush=True)
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=0)
        found.append(ours)
    return found, list(profiles.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a BERT, by name or folder")
    parser.add_argument("--steps", type=int, default=4)
    options = parser.parse_args()

    torch.manual_seed(0)
    # Dropout compiles too, but draws other numbers than PyTorch's, so the losses could not be compared.
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        options.model, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0, dtype=torch.float32
    ).train()
    tokens = transformers.AutoTokenizer.from_pretrained(options.model)(list(REVIEWS), padding=True, return_tensors="pt")
    _, profiles = fine_tune(model, dict(tokens), torch.tensor(list(REVIEWS.values())), options.steps)
    for name, profile in zip(("forward", "backward", "AdamW"), profiles, strict=True):
        print(f"{name}: {profile.launches} launches, modelled at {profile.time_us:,.0f} us")


if __name__ == "__main__":
    main()
