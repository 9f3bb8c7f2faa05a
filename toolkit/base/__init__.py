"""Small utilities that every other part uses: errors, messages, seeds, digests, files and tensors."""
