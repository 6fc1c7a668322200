// Frozen linear layers with LoRA: output = rows @ weight.T + bias + scale * (rows @ down.T) @ up.T.
#include "kernels.h"
#include "product.h"

KERNEL void use_integers(bool used) { in_integers = used; }

KERNEL void multiply(const Matrix& out, const Matrix& left, const Matrix& right, float scale, bool add) {
#pragma omp parallel
  multiply_share(out, left, right, scale, add);
}

KERNEL void project(const Layers& layers, long tokens, const float* input, float* bottlenecks, float** outputs) {
  const Matrix rows = dense(input, tokens, layers.inputs);
#pragma omp parallel
  {
    for (long i = 0; i < layers.count; i++) {
      const Layer& layer = layers[i];
      if (layer.down.rows) multiply_share(layers.part(bottlenecks, tokens, i), rows, layer.down.transposed(), 1, false);
      if (const long width = layer.weight.rows; layer.bias) {
#pragma omp for nowait
        for (long token = 0; token < tokens; token++) std::copy_n(layer.bias, width, outputs[i] + token * width);
      }
    }
#pragma omp barrier
    for (long i = 0; i < layers.count; i++) {
      const Layer& layer = layers[i];
      const Matrix output = dense(outputs[i], tokens, layer.weight.rows);
      multiply_share(output, rows, layer.weight.transposed(), 1, layer.bias);
      if (layer.down.rows)
        multiply_share(output, layers.part(bottlenecks, tokens, i), layer.up.transposed(), layer.scale, true);
    }
  }
}
