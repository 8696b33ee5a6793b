distributed_type: DEEPSPEED
mixed_precision: 'no'
num_machines: 1
num_processes: 8
same_network: true
tpu_env: []
deepspeed_config:
  zero_stage: 3
  gradient_accumulation_steps: 1
  offload_param_device: none
  offload_optimizer_device: none
  zero3_init_flag: true
