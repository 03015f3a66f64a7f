// This folder's headers use only the standard library, so that nvcc can build them alone.
#pragma once

// Inlined into each instruction set's loop, and into CUDA kernels.
#ifdef __CUDACC__
#define BLOCKMAP_INLINE __host__ __device__ __forceinline__
#else
#define BLOCKMAP_INLINE __attribute__((always_inline)) inline
#endif
