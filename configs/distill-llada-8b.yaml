# LoRA on LLaDA-8B-Instruct, on one 80 GB GPU, or on eight by data parallelism:
#   d3gen distill runs/x --out runs/student --config configs/distill-llada-8b.yaml
# The hyperparameters are d3LLM's. It has run only on a tiny checkpoint.
lora_rank: 256
learning_rate: 2e-5
schedule: constant_with_warmup
epochs: 6
entropy_weight: 2

batch_size: 128
micro_batch_size: 8
gradient_checkpointing: true
held_out: 512
log_steps: 5
save_steps: 250
