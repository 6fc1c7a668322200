# DeepCompress's maths benchmarks and sampling (arXiv 2510.27419), for validate, test and scale. It names no model.
data:
  val: [math500, amc23, olympiad, minerva, aime24, aime25, polymath]
  test: null # the same as val
eval:
  problems_per_prompt: 1
  temperature: 0.6
  top_p: 0.95
  samples: 16
budget:
  eval_tokens: 32768
