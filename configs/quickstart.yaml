# BCR with LoRA on a 135M model and generated word problems: minutes on two CPU cores.
policy:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  lora_rank: 16
  activation_checkpointing: false
data:
  train: generated
  val: generated[:96]
  problems_per_prompt: 2
  prompts_per_step: 4
prompt:
  # So small a model rarely keeps the format without an example. One solution is short and one is padded: the model
  # starts by mostly copying the padded one, and has waste to lose.
  example:
    - question: Mia has 13 plums and gets 2 more. How many plums does Mia have now?
      solution: Mia has 13 plums and gets 2 more. 13 + 2 = 15.
      answer: "15"
    - question: Tom has 7 kites and buys 5 more. How many kites does Tom have now?
      solution: >-
        Tom has 7 kites and buys 5 more. 7 + 5 = 12. So Tom has 12 kites now.
        This means that the final answer to the problem is 12, so that is the number to give.
      answer: "12"
budget:
  tokens: 88 # room for two short solutions, but not for a padded one
  eval_tokens: 160
rollout:
  group_size: 6
  temperature: 0.8
reward:
  format_weight: 0.25
  format_needs_accuracy: true
optim:
  lr: 5.0e-4
  micro_batch_tokens: 1536
trainer:
  max_steps: 8
