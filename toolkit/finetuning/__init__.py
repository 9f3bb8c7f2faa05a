"""Starting from a pretrained model: its settings, its loading, LoRA, and a reference model's scores."""
