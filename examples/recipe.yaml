# A training set from the embedded teacher, on a CPU. docs/recipe.md explains each line.
model: demo
data:
  - {data: demo, limit: 200, weight: 3}
  - {data: examples/extra.csv, question_column: task, answer_column: result, keep_columns: [level], weight: 1}
exclude: [examples/held_out.csv]
samples: 4
target_kept: 60
gen_length: 128
