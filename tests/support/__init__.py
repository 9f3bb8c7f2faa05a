"""What the tests share: real processes, tiny models, and references in plain PyTorch."""
