# DeepCompress's alpha and decay. Add your own model and data to `command`, then: wandb sweep configs/sweeps/deepcompress.yaml
name: deepcompress
program: lit_reason
method: bayes
run_cap: 12
metric:
  name: val/objective
  goal: maximize
parameters:
  reward.alpha:
    distribution: log_uniform_values
    min: 0.05
    max: 0.8
  pass_ratio.decay:
    values: [0.9, 0.95, 0.99]
command:
  - ${env}
  - ${interpreter}
  - -m
  - ${program}
  - fit
  - --config=deepcompress
  - --config=wandb
  - --eval.samples=4 # the objective drops at its floor, so a noisy accuracy would decide the sweep
  - --output=runs/sweep-deepcompress/trial
  - ${args}
