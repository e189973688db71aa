# LLaDA2.1-mini in its quality mode. Its config.json looks like 2.0's, so editing_threshold turns editing on.
model: inclusionAI/LLaDA2.1-mini
data: openai/gsm8k

gen_length: 1024
block_length: 32
threshold: 0.7
editing_threshold: 0.5
max_post_steps: 16
temperatures: [0, 0.1]
