distributed_type: FSDP
mixed_precision: bf16
num_machines: 1
num_processes: 8
same_network: true
tpu_env: []
fsdp_config:
  fsdp_version: 2
  fsdp_reshard_after_forward: true
  fsdp_offload_params: false
  fsdp_activation_checkpointing: false
  fsdp_cpu_ram_efficient_loading: true
