# accelerate launch --config_file launch/one_gpu.yaml recipes/pretrain.py
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
num_processes: 1
