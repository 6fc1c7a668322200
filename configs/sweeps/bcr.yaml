# BCR's N and budget. Add your own model and data to `command`, then: wandb sweep configs/sweeps/bcr.yaml
name: bcr
program: lit_reason
method: grid
metric:
  name: val/objective
  goal: maximize
parameters:
  data.problems_per_prompt:
    values: [2, 3, 4]
  budget.tokens:
    values: [4096, 5120, 6144]
command:
  - ${env}
  - ${interpreter}
  - -m
  - ${program}
  - fit
  - --config=bcr
  - --config=wandb
  - --eval.samples=4 # the objective drops at its floor, so a noisy accuracy would decide the sweep
  - --output=runs/sweep-bcr/trial
  - ${args}
