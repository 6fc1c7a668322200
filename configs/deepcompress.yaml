# DeepCompress (arXiv 2510.27419): DAPO with a length reward that shortens Simple problems and extends Hard ones.
policy:
  name: Qwen/Qwen2.5-3B
data:
  train: deepmath
  problems_per_prompt: 1
  prompts_per_step: 512
budget:
  tokens: 10240
rollout:
  group_size: 32
  dynamic_sampling: true
reward:
  wrong: -1
  format_weight: 0
  overlong_share: 0.2 # 2,048 of 10,240 tokens
  alpha: 0.2
pass_ratio:
  decay: 0.99
loss:
  kl: 0
  clip_high: 0.28
  average: token
optim:
  warmup_steps: 10
  weight_decay: 0.1
  prompts_per_update: 32
eval:
  top_p: 0.95
trainer:
  max_steps: 600
