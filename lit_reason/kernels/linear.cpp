// Frozen linear layers with LoRA: output = rows @ weight.T + bias + scale * (rows @ down.T) @ up.T.
#include "kernels.h"
#include "product.h"

KERNEL void multiply(const Matrix& out, const Matrix& left, const Matrix& right, bool add) {
#pragma omp parallel
  multiply_share(out, left, right, 1, add);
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

// `adapter_grads` are two for each layer that has an adapter: of `down`, and of `up` transposed.
KERNEL void project_back(const Layers& layers, long tokens, const float* input, const float* bottlenecks,
                         float** output_grads, float* bottleneck_grads, float* input_grad, float** adapter_grads) {
  const Matrix rows = dense(input, tokens, layers.inputs), rows_grad = dense(input_grad, tokens, layers.inputs);
  auto grad_of = [&](long i) { return dense(output_grads[i], tokens, layers[i].weight.rows); };
#pragma omp parallel firstprivate(adapter_grads)
  {
    for (long i = 0; i < layers.count; i++)
      if (layers[i].down.rows)
        multiply_share(layers.part(bottleneck_grads, tokens, i), grad_of(i), layers[i].up, layers[i].scale, false);
#pragma omp barrier
    for (long i = 0; i < layers.count; i++) {
      const Layer& layer = layers[i];
      multiply_share(rows_grad, grad_of(i), layer.weight, 1, i > 0);
      if (const long rank = layer.down.rows) {
        const Matrix bottleneck = layers.part(bottlenecks, tokens, i), grad = layers.part(bottleneck_grads, tokens, i);
        const Matrix down_grad = dense(*adapter_grads++, rank, layers.inputs);
        const Matrix up_grad = dense(*adapter_grads++, rank, layer.weight.rows);
        multiply_share(rows_grad, grad, layer.down, 1, true);
        multiply_share(down_grad, grad.transposed(), rows, 1, false);
        multiply_share(up_grad, bottleneck.transposed(), grad_of(i), layer.scale, false);
      }
    }
  }
}
