// A decoder layer for one new token of each rollout. Through Python, its dozen calls would take a third of the time.
#include "kernels.h"

// `parts` lead into attention, out of it, into the MLP and out of it. `norms` are the weights of those before attention
// and the MLP, and then of the queries' and the keys', which may be null.
KERNEL void decode_layer(const Decoding& step, const Layers** parts, const float** norms, float epsilon, float scale,
                         float** stores, const float* cosines, const float* sines, const float* input, float* output) {
  const long tokens = step.rollouts, width = parts[0]->inputs, inner = parts[3]->inputs;
  const long heads = parts[1]->inputs / step.width, kv_width = step.kv_heads * step.width;
  static thread_local Room rooms[8];
  auto room = [tokens, next = rooms](long columns) mutable { return next++->matrix(tokens, columns)[0]; };
  float *rows = room(width), *attended = room(heads * step.width), *halves[] = {room(inner), room(inner)};
  float *by_head[] = {room(heads * step.width), room(kv_width), room(kv_width)};  // queries, keys and values
  float* bottlenecks = room(std::max({parts[0]->ranks, parts[1]->ranks, parts[2]->ranks, parts[3]->ranks}));
  auto add_to_output = [&](const float* other) {
#pragma omp simd
    for (long i = 0; i < tokens * width; i++) output[i] += other[i];
  };

  rms_norm(tokens, width, input, norms[0], epsilon, rows);
  project(*parts[0], tokens, rows, bottlenecks, by_head);
  for (int i : {0, 1}) {
    const long count = i ? step.kv_heads : heads;
    if (norms[2 + i]) rms_norm(tokens * count, step.width, by_head[i], norms[2 + i], epsilon, by_head[i]);
    rotate(tokens, count, step.width, by_head[i], cosines, sines, 1, by_head[i]);
  }
  attend_new_tokens(step, heads, by_head[0], by_head[1], by_head[2], scale, stores, attended);
  project(*parts[1], tokens, attended, bottlenecks, &output);
  add_to_output(input);

  rms_norm(tokens, width, output, norms[1], epsilon, rows);
  project(*parts[2], tokens, rows, bottlenecks, halves);
  swiglu(tokens * inner, halves[0], halves[1], halves[0]);
  project(*parts[3], tokens, halves[0], bottlenecks, &rows);
  add_to_output(rows);
}
