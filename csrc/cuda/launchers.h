// The module's operations. Each queues its kernels and returns without waiting for them.
//
// Shapes and meanings are those of the references in fastlin/_kernels/reference. The caller,
// fastlin/_kernels/cuda.py, has checked shapes and dtypes, allocated the results and seen to the
// unit strides named here. No tensor is empty.
#pragma once

#include "array.h"
#include "queue.h"

namespace fastlin {

// Every tensor but `rstd` has unit stride along D.
void layer_norm_jvp(const Queue& queue, Array out, Array dx, Array dw, Array db, Array unit,
                    Array rstd, Array weight, bool centred);
void layer_norm_vjp(const Queue& queue, Array dx, Array dw, Array db, Array g, Array unit,
                    Array rstd, Array weight, bool centred);

// `unit` is (1, N, K, S). It and the tangents have unit stride along K if `channels_last`, and
// otherwise along S.
void batch_norm_jvp(const Queue& queue, Array out, Array dx, Array dw, Array db, Array unit,
                    Array rstd, Array weight, bool coupled, bool channels_last);
void batch_norm_vjp(const Queue& queue, Array dx, Array dw, Array db, Array g, Array unit,
                    Array rstd, Array weight, bool coupled, bool channels_last);

// `out` and `t` are (outer, T, inner), and `slope` is (outer, 1, inner).
void activation_product(const Queue& queue, Array out, Array t, Array slope);

// `out` and `t` are (T, R, D) and `probs` is (R, D), with unit stride along D.
void softmax_product(const Queue& queue, Array out, Array t, Array probs, bool log,
                     bool transposed);

// Any strides are correct. `channels_last` says which order of threads suits them.
void max_pool_jvp(const Queue& queue, Array out, Array t, Array winners, bool channels_last);
void max_pool_vjp(const Queue& queue, Array out, Array g, Array winners, bool channels_last);
void avg_pool_jvp(const Queue& queue, Array out, Array t, Window window, bool channels_last);
void avg_pool_vjp(const Queue& queue, Array out, Array g, Window window, bool channels_last);

// The queue's dtype is that of `out` or `g`.
void embedding_jvp(const Queue& queue, Array out, Array tables, Array ids, Index padding);
void embedding_accumulate(const Queue& queue, Array tables, Array g, Array ids, Index padding);

}  // namespace fastlin
