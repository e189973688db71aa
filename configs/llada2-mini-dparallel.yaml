# LLaDA2.0-mini on the problems that d3LLM distils from.
model: inclusionAI/LLaDA2.0-mini
data: Zigeng/dParallel_LLaDA_Distill_Data

gen_length: 1024
block_length: 32
threshold: 0.95
temperatures: [0, 0.1]
