"""`toolkit check`: whether a training script's result depends on its layout."""
