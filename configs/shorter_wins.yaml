# Shorter right answers earn more, in every group: DeepCompress's length reward with beta fixed at 1.
policy:
  name: hbx/JustRL-DeepSeek-1.5B
data:
  train: deepmath
  problems_per_prompt: 1
  prompts_per_step: 24
budget:
  tokens: 16384 # only a ceiling: it need not bind
rollout:
  group_size: 8
reward:
  format_weight: 0.1
  alpha: 1
  beta: 1
  length_when_all_correct: true # these groups hold the plainest waste
loss:
  kl: 0
  average: token
  divide_by_std: false # else a group that differs only in length would count as much as one that differs in accuracy
trainer:
  max_steps: 375
