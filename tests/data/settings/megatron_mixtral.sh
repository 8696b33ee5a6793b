DATA=$3
FLAGS=(
    --num-layers 2 --hidden-size 256 --num-attention-heads 2 --num-experts 2 \
    --seq-length 256 --micro-batch-size 1 --global-batch-size 4 \
  # --bf16 \
    --expert-model-parallel-size 2 --use-distributed-optimizer --sequence-parallel
)
torchrun pretrain_gpt.py ${FLAGS[@]}
