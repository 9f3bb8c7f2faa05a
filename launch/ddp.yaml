# One machine, with a whole model on each GPU.
# accelerate launch --config_file launch/ddp.yaml --num_processes 8 recipes/pretrain.py
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_processes: 2
