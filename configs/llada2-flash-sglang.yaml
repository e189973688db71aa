# LLaDA2.0-flash: about 206 GB in bfloat16, so each worker spreads it over four 80 GB GPUs.
# It needs SGLang, in an environment of its own: docs/sglang.md
model: inclusionAI/LLaDA2.0-flash
engine: sglang
tensor_parallel: 4
data: openai/gsm8k

gen_length: 1024
block_length: 32
threshold: 0.95
temperatures: [0, 0.1]
