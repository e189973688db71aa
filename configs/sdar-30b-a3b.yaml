# SDAR-30B-A3B-Chat, an MoE whose weights take 57 GiB in bfloat16. `quantization: int8` halves that.
model: JetLM/SDAR-30B-A3B-Chat
data: openai/gsm8k

gen_length: 1024
threshold: 0.85
temperatures: [0, 0.1]
