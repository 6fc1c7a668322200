# Evaluate or predict on an OpenAI-compatible server, with no local weights. Add --sampler.urls.
sampler:
  class_path: lit_reason.sampling.server.ServerSampler
