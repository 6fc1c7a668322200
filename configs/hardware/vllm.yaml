# Sample from vLLM servers, which are sent the weights every step. --sampler.launch starts them: see docs/servers.md.
sampler:
  class_path: lit_reason.sampling.vllm.VllmSampler
