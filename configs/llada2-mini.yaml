# LLaDA2.0-mini on GSM8K. docs/settings.md lists every key; a flag overrides its key.
model: inclusionAI/LLaDA2.0-mini
data: openai/gsm8k

gen_length: 1024
block_length: 32
threshold: 0.95
temperatures: [0, 0.1]
