# LoRA on LLaDA2.0-mini, on one 80 GB GPU, or on eight by data parallelism:
#   d3gen distill runs/x --out runs/student --config configs/distill-llada2-mini-lora.yaml
#   torchrun --nproc-per-node 8 -m d3gen distill ...
# Rank, rate, schedule and epochs are d3LLM's for its 8B teachers, and are not tuned for this one.
lora_rank: 256
lora_experts: false  # at this rank the 4,864 routed experts' adapters would have 7 billion parameters
learning_rate: 2e-5
schedule: constant_with_warmup
epochs: 6

batch_size: 128
micro_batch_size: 16
# A typical micro-batch has 11,000 packed tokens. Long answers would not fit without recomputation.
gradient_checkpointing: true
recompute_above: 16384
held_out: 512
log_steps: 5
save_steps: 250
