# Learn to reply as the starting model does when it is asked to be brief. See docs/methods.md.
methods:
  - class_path: lit_reason.methods.self_distill.SelfDistill
data:
  problems_per_prompt: 1
  prompts_per_step: 16
budget:
  tokens: follow
rollout:
  group_size: 2
loss:
  kl: 0
  average: token
optim:
  target_kl: 0.6
trainer:
  val_check_interval: 8
  max_steps: 100
