# BCR's benchmarks and sampling (arXiv 2604.02322), for validate, test and scale. It names no model.
data:
  val: [aime25, amc23, minerva, math500, olympiad]
  test: null # the same as val
eval:
  problems_per_prompt: 1
  temperature: 0.6
  top_p: 0.9
  samples: 4 # ours
budget:
  eval_tokens: 32768 # ours
