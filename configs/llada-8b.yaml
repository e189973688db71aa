# LLaDA-8B-Instruct as d3LLM decodes it: one token per step. LLaDA-1.5 differs only in `model`.
model: GSAI-ML/LLaDA-8B-Instruct
data: openai/gsm8k

gen_length: 256
block_length: 32
threshold: none
temperatures: [0, 0.1]
