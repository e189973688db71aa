# Distils LLaDA2.0-mini (16.3B parameters) on eight 80 GB GPUs:
#   torchrun --nproc-per-node 8 -m d3gen distill runs/x --out runs/student --config configs/distill-llada2-mini.yaml
# It has run only at small size, on CPU ranks. docs/distillation.md has the memory budget.
fsdp: true
bf16: true
gradient_checkpointing: true

batch_size: 128
micro_batch_size: 4
# d3LLM trains LoRA adapters for 6 epochs at 2e-5. This trains every weight, so it takes fewer and smaller
# steps; neither figure has been tuned.
epochs: 2
learning_rate: 5e-6
schedule: constant_with_warmup

held_out: 512
log_steps: 5
save_steps: 250
