NGPU=${NGPU:-"8"}
MODULE=${MODULE:-"llama3"}
CONFIG=${CONFIG:-"llama3_debugmodel"}
torchrun --nproc_per_node=${NGPU} --tee 3 \
    -m torchtitan.train --module ${MODULE} --config ${CONFIG} "$@"
