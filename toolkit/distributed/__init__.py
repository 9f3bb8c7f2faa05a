"""Starting several processes, keeping them in step, and adding up their gradients."""
