// What a layer does to each token by itself, in one pass over memory. Tensors are dense [tokens, width].
#include "kernels.h"

static float inverse_rms(const float* row, long width, float epsilon) {
  return 1 / std::sqrt(dot(row, row, width) / width + epsilon);
}

static Vector sigmoid(Vector x) { return 1 / (1 + exponential(-x)); }

KERNEL void rms_norm(long tokens, long width, const float* rows, const float* weight, float epsilon, float* out) {
#pragma omp parallel for
  for (long start = 0; start < tokens * width; start += width) {
    const float scale = inverse_rms(rows + start, width, epsilon);
#pragma omp simd
    for (long i = 0; i < width; i++) out[start + i] = rows[start + i] * scale * weight[i];
  }
}

// `grads` comes in as the output's gradient, and leaves as the input's.
KERNEL void rms_norm_back(long tokens, long width, const float* rows, const float* weight, float epsilon,
                          float* grads) {
#pragma omp parallel for
  for (long start = 0; start < tokens * width; start += width) {
    const float *row = rows + start, scale = inverse_rms(row, width, epsilon);
    float* grad = grads + start;
#pragma omp simd
    for (long i = 0; i < width; i++) grad[i] *= weight[i];
    const float along = dot(grad, row, width) * scale * scale / width;
#pragma omp simd
    for (long i = 0; i < width; i++) grad[i] = (grad[i] - row[i] * along) * scale;
  }
}

KERNEL void swiglu(long entries, const float* gates, const float* ups, float* out) {
#pragma omp parallel for
  for (long i = 0; i < entries; i += LANES) {
    const long count = entries - i;
    const Vector gate = load(gates + i, count);
    store(out + i, gate * sigmoid(gate) * load(ups + i, count), count);
  }
}

// `grads` comes in as the output's gradient, and leaves as that of `ups`.
KERNEL void swiglu_back(long entries, const float* gates, const float* ups, float* grads, float* gate_grads) {
#pragma omp parallel for
  for (long i = 0; i < entries; i += LANES) {
    const long count = entries - i;
    const Vector gate = load(gates + i, count), open = sigmoid(gate), grad = load(grads + i, count) * open;
    store(gate_grads + i, grad * load(ups + i, count) * (1 + gate * (1 - open)), count);
    store(grads + i, grad * gate, count);
  }
}

// Rotary positions, for [tokens, heads, width]. A direction of -1 turns back, which gives the gradient.
KERNEL void rotate(long tokens, long heads, long width, const float* rows, const float* cosines, const float* sines,
                   float direction, float* out) {
  const long half = width / 2;
#pragma omp parallel for
  for (long token = 0; token < tokens; token++) {
    const float *cosine = cosines + token * width, *sine = sines + token * width;
    for (long start = token * heads * width; start < (token + 1) * heads * width; start += width)
      by_vectors(half, [=](long i, long count) {
        const Vector x = load(rows + start + i, count), y = load(rows + start + half + i, count);
        const Vector across = load(cosine + i, count), up = load(sine + i, count) * direction;
        store(out + start + i, x * across - y * up, count);
        store(out + start + half + i, y * across + x * up, count);
      });
  }
}
