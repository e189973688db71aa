# The embedded teacher on its own problems. It needs no GPU and no network.
model: demo
data: demo
limit: 200
gen_length: 128
workers: 2
