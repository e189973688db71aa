# SDAR-4B-Chat. The other dense SDAR models differ only in `model`. The block length is the checkpoint's.
model: JetLM/SDAR-4B-Chat
data: openai/gsm8k

gen_length: 1024
threshold: 0.85
temperatures: [0, 0.1]
