# Experimental: BCR's shared budget, with DeepCompress's length reward on each segment.
policy:
  name: hbx/JustRL-DeepSeek-1.5B
data:
  train: deepmath
  problems_per_prompt: 3
  prompts_per_step: 8
budget:
  tokens: 5120
rollout:
  group_size: 8
  dynamic_sampling: true
reward:
  wrong: -1
  format_weight: 0.1
  alpha: 0.2
pass_ratio:
  decay: 0.99
loss:
  kl: 0
  clip_high: 0.28
  average: token
optim:
  warmup_steps: 10
trainer:
  max_steps: 375
