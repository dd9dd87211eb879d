"""From PyTorch: `torch.export`, `torch.compile` and custom ops. Only the modules below import torch."""
