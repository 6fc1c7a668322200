# Sample from vLLM servers, which are sent the weights every step. docs/vllm.md has the command that starts one.
sampler:
  class_path: lit_reason.sampling.vllm.VllmSampler
