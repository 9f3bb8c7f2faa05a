"""From files to rows of tokens. Knows nothing of training."""
