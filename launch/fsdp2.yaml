# One machine, with the model split over its GPUs. It does what --shard does.
# accelerate launch --config_file launch/fsdp2.yaml --num_processes 8 recipes/pretrain.py
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_processes: 2
fsdp_config:
  fsdp_version: 2
  fsdp_reshard_after_forward: true  # false keeps the weights whole until the backward pass: faster, and larger
