// This folder's headers use only the standard library, so that nvcc can build them alone.
#pragma once

// Inlined into each instruction set's loop, and into CUDA kernels.
#ifdef __CUDACC__
#define BLOCKMAP_INLINE __host__ __device__ __forceinline__
#else
#define BLOCKMAP_INLINE __attribute__((always_inline)) inline
#endif

// A loop over a GPU thread's own values must be unrolled for those to stay in registers.
#ifdef __CUDA_ARCH__
#define BLOCKMAP_PRAGMA(text) _Pragma(#text)
#define BLOCKMAP_UNROLL BLOCKMAP_PRAGMA(unroll)
#define BLOCKMAP_UNROLL_BY(count) BLOCKMAP_PRAGMA(unroll count)
#else
#define BLOCKMAP_UNROLL
#define BLOCKMAP_UNROLL_BY(count)
#endif
