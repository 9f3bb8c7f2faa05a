"""`Run` and its parts. They stand on the helpers, which know nothing of them."""
