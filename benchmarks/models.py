"""Real models, with their real weights: compile each once, check it against PyTorch on the simulator, and measure it.

    python -m benchmarks.models [NAME ...]

Each model runs in a process of its own, so that peak memory is its own. Latency is modelled, not measured.
"""

from __future__ import annotations

import argparse
import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import nn

import tilefwk as tw
from tilefwk.ir.tile import Assign, If, Launch
from tilefwk.symbolic import evaluate

TOLERANCE = 1e-3  # Of the largest output.
TEXT_SHAPES = ((1, 1), (3, 37), (2, 200))
IMAGE_SHAPES = ((1, 3, 224, 224), (3, 3, 224, 224))
HEADER = (
    "| Model | Worst error, of the largest output | Compile after export, CPU s | Launches a layer, at most "
    "| Workspace over its minimum, at worst | Peak memory over the weights | Modelled us at each shape |\n"
    "|---|--:|--:|--:|--:|--:|--:|"
)


class Block(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
        shortcut = [nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)] if stride > 1 else []
        self.downsample = nn.Sequential(*shortcut)

    def forward(self, x):
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        y += self.downsample(x)
        return y.relu_()


class ResNet18(nn.Module):
    """With the parameter names of timm's, which would bring in torchvision."""

    def __init__(self, width=64, classes=1000):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, width, 7, 2, 3, bias=False), nn.BatchNorm2d(width)
        self.layer1 = nn.Sequential(Block(width, width, 1), Block(width, width, 1))
        self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(Block(n, 2 * n, 2), Block(2 * n, 2 * n, 1)) for n in (width, 2 * width, 4 * width)
        )
        self.fc = nn.Linear(8 * width, classes)

    def forward(self, images):
        x = nn.functional.max_pool2d(self.bn1(self.conv1(images)).relu_(), 3, 2, 1)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return (self.fc(nn.functional.adaptive_avg_pool2d(x, 1).flatten(1)),)


def load_resnet(name):
    model = ResNet18()
    model.load_state_dict(load_file(hf_hub_download(name, "model.safetensors")))
    return model.eval()


def load_text(auto_class):
    def load(name):
        model = auto_class.from_pretrained(name, attn_implementation="eager", dtype=torch.float32)
        model.config.use_cache = False
        return model.eval()

    return load


def text_inputs(batch, length, vocabulary=20_000):
    """Random tokens. Each row but the first is padded: the second at its end, and the third at its start."""
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[1::3, length - length // 3 :] = 0
    mask[2::3, : length // 4] = 0
    return {"input_ids": torch.randint(vocabulary, (batch, length)), "attention_mask": mask}


def image_inputs(*shape):
    return {"images": torch.randn(shape)}


def export(model, example):
    """The batch is dynamic, and so is the length of a text."""
    batch, length = torch.export.Dim("batch", min=1, max=64), torch.export.Dim("length", min=1, max=512)
    dynamic = {name: {0: batch, 1: length} if x.ndim == 2 else {0: batch} for name, x in example.items()}
    with torch.no_grad():
        return torch.export.export(model, (), example, dynamic_shapes=dynamic)


def error(results, model, inputs):
    """The greatest difference in any output, as a part of that output's largest element."""
    with torch.no_grad():
        outputs = zip(results[:], model(**inputs)[:], strict=True)
        return torch.stack([(ours - theirs).abs().max() / theirs.abs().max() for ours, theirs in outputs]).max().item()


@dataclass(frozen=True)
class Model:
    name: str
    load: Callable
    layers: int
    inputs: Callable = text_inputs
    example: tuple = (2, 16)
    shapes: tuple = TEXT_SHAPES


MODELS = {
    "distilgpt2": Model("distilbert/distilgpt2", load_text(transformers.AutoModelForCausalLM), 6),
    "MiniLM": Model("sentence-transformers/all-MiniLM-L6-v2", load_text(transformers.AutoModel), 6),
    "SmolLM2": Model("HuggingFaceTB/SmolLM2-135M-Instruct", load_text(transformers.AutoModelForCausalLM), 30),
    "resnet18": Model("timm/resnet18.a1_in1k", load_resnet, 8, image_inputs, (2, 3, 224, 224), IMAGE_SHAPES),
}


def launches_at(sizes, host):
    """Those that a call makes, where the host picks among variants by its sizes."""
    for statement in host:
        match statement:
            case Assign(variable, value):
                sizes[variable.name] = evaluate(value, sizes)
            case If(condition, then, otherwise):
                yield from launches_at(sizes, then if evaluate(condition, sizes) else otherwise)
            case Launch():
                yield statement


def workspace(program, inputs):
    """The bytes of workspace, and the most bytes that are live at one launch, which no allocation can go below."""
    sizes = program.binder.bind(program.flatten((), inputs)).scalars
    steps = list(launches_at(dict(sizes), program.tiles.host))
    live = [0] * len(steps)
    for temporary in program.tiles.temporaries:
        users = [place for place, launch in enumerate(steps) if temporary.name in launch.buffers]
        for place in range(users[0], users[-1] + 1) if users else ():
            live[place] += evaluate(temporary.size, sizes)
    return evaluate(program.tiles.workspace_size, sizes), max(live)


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def measure(key):
    """Print a model's row, and say whether it matches PyTorch."""
    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    spec = MODELS[key]
    model = spec.load(spec.name)
    exported = export(model, spec.inputs(*spec.example))
    start = time.process_time()
    program = tw.from_torch(exported)
    seconds = time.process_time() - start
    calls = [spec.inputs(*shape) for shape in spec.shapes]
    results = [program(**inputs) for inputs in calls]
    weights, peak = sum(parameter.nbytes for parameter in model.parameters()), peak_bytes()  # Before PyTorch runs.
    errors = [error(result, model, inputs) for inputs, result in zip(calls, results, strict=True)]
    profiles = [program.profile(**inputs) for inputs in calls]
    cells = [
        spec.name.partition("/")[2],
        f"{torch.tensor(errors).max():.1e}",
        f"{seconds:.1f}",
        f"{max(profile.launches for profile in profiles) / spec.layers:.1f}",
        f"{max(used / least for used, least in (workspace(program, inputs) for inputs in calls)):.2f}",
        f"{peak / weights:.1f}",
        ", ".join(f"{profile.time_us:.0f}" for profile in profiles),
    ]
    print(f"| {' | '.join(cells)} |", flush=True)
    return all(each <= TOLERANCE for each in errors)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(MODELS)}; by default, all")
    names = parser.parse_args().names or list(MODELS)
    if unknown := set(names) - set(MODELS):
        parser.error(f"there is no model {unknown.pop()}; choose from {', '.join(MODELS)}")
    print(HEADER, flush=True)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        wrong = [name for name, matches in zip(names, pool.map(measure, names), strict=True) if not matches]
    if wrong:
        sys.exit(f"{', '.join(wrong)}: further than {TOLERANCE} from PyTorch")


if __name__ == "__main__":
    main()
