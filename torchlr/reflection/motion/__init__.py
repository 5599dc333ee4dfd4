"""Finding the motions of both layers."""

from torchlr.reflection.motion.estimator import Motion, ParallaxMotion
