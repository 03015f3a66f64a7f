"""Fluid's DistributeTranspiler, for scripts on stock Paddle 1.8."""
