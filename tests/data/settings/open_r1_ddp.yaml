distributed_type: MULTI_GPU
mixed_precision: bf16
gpu_ids: all
num_machines: 1
num_processes: 8
same_network: true
tpu_env: []
