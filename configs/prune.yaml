# Learn the model's own right replies, less the sentences that nothing later depends on. See docs/methods.md.
methods:
  - class_path: lit_reason.methods.prune.Prune
data:
  problems_per_prompt: 1
  prompts_per_step: 24
budget:
  tokens: follow
rollout:
  group_size: 2
  temperature: 0.7
loss:
  kl: 0
optim:
  target_kl: 0.6
plateau:
  patience: 2
checkpoint:
  best: tokens
trainer:
  val_check_interval: 8
  max_steps: 400
