# Dream-7B as d3LLM decodes it: one token per step. `entropy_threshold: 0.5` unmasks several.
model: Dream-org/Dream-v0-Instruct-7B
data: openai/gsm8k

gen_length: 512
block_length: 32
temperatures: [0, 0.1]
