# A 135M model on plain word problems, with no instruction and no example: minutes on two CPU cores. It takes a GPU if there is one.
extends: [brevity, cpu]
policy:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
task: number
data:
  train: stories
margin: 0.15 # a narrower one needs more problems than two cores can judge in minutes
budget:
  eval_tokens: 256
trainer:
  accelerator: auto
  devices: 1
  max_steps: 12
  val_check_interval: 6
