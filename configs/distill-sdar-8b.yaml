# LoRA on SDAR-8B, on one 80 GB GPU, or on eight by data parallelism:
#   d3gen distill runs/x --out runs/student --config configs/distill-sdar-8b.yaml
# Rank, rate, schedule and epochs are d3LLM's. It has run only on a tiny checkpoint.
lora_rank: 256
learning_rate: 2e-5
schedule: constant_with_warmup
epochs: 6

batch_size: 128
micro_batch_size: 8
gradient_checkpointing: true
held_out: 512
log_steps: 5
save_steps: 250
