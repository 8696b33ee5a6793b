SPLIT=(
	--tensor-model-parallel-size 8
	--pipeline-model-parallel-size 16
)
torchrun pretrain_gpt.py --num-layers 96 --hidden-size 12288 --seq-length 2048 --fp16 \
    --micro-batch-size 1 --global-batch-size 1536 --data-path $5 ${SPLIT[@]}
