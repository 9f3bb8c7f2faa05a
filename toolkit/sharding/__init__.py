"""FSDP2: `shards` splits a model, `tensors` handles split tensors, and `copies` makes a model's other forms."""
