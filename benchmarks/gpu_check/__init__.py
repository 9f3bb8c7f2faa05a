"""`make gpu-check`: the promise, the fast paths and the speed, on this machine's GPU. See docs/gpus.md."""
