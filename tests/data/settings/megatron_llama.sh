SAVE=${1:-"saves"}
TP=1
ROWS=1
BATCH=128
LENGTH=8192
KIND="fp8"
SHAPE=(
    --num-layers 32 --hidden-size 4096 --num-attention-heads 32
    --seq-length $LENGTH
)
RUN=(
    --micro-batch-size $ROWS
    --global-batch-size $BATCH  # for all ranks
    --bf16
    --grad-reduce-in-bf16
    --tensor-model-parallel-size $TP
    # --pipeline-model-parallel-size $PP
    --sequence-parallel
    --use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather
)
if [[ "$KIND" == "fp8" ]]; then
    RUN+=("--fp8-format hybrid")
fi
torchrun pretrain_gpt.py ${SHAPE[@]} ${RUN[@]} --save "$SAVE"
