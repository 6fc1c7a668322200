# RL with a length reward. It sets its own learning rate and budget, and stops when it stops gaining. See docs/methods.md.
methods: null # or it would go on pruning after `recommended`
policy:
  name: hbx/JustRL-DeepSeek-1.5B
data:
  train: deepmath
  problems_per_prompt: 1
  prompts_per_step: 24
budget:
  tokens: follow
rollout:
  group_size: 8
  temperature: 0.7
reward:
  format_weight: 0
  alpha: 0 # or a run that began as shorter_wins would keep its length reward beside this one
  terms:
    - class_path: lit_reason.rl.brevity.Brevity
      init_args:
        weight: 1.5
loss:
  kl: 0
  average: token
  divide_by_std: false # else a group that differs only in length would count as much as one that differs in accuracy
optim:
  target_kl: 0.6
plateau:
  patience: 2
checkpoint:
  best: tokens
trainer:
  val_check_interval: 8
  max_steps: 400
